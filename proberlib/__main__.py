import sys

from proberlib.cli.main import main

sys.exit(main())
