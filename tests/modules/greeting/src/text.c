#include "text.h"

char *greeting_text = GREETING;
