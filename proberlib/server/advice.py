"""What the user can do about a directive or a variable that their nginx does not know."""

from __future__ import annotations

from proberlib.conf import versions
from proberlib.server.binary import Nginx
from proberlib.server.boot_errors import UnknownName
from proberlib.server.helper_modules import package_of

_HOW_TO_GET_ONE = (
    "Name another with --nginx: one from nginx.org's packages or, without root, "
    "./ng/sbin/nginx after `micromamba create -p ./ng -c conda-forge nginx`."
)


def for_unknown(unknown: UnknownName, nginx: Nginx) -> str | None:
    name = f"${unknown.name}" if unknown.is_variable else unknown.name
    this = f"this is {nginx.flavor} {nginx.version}"
    since, option = versions.first_with(unknown.name), versions.option_for(unknown.name)
    if since and not nginx.is_at_least(*map(int, since.split("."))):
        if option == "with-http_v3_module":
            return f"{name} needs nginx {since} or later, built --{option}, and {this}. nginx.org's packages have that."
        return f"{name} needs nginx {since} or later, and {this}. {_HOW_TO_GET_ONE}"
    if unknown.name in versions.REMOVED:
        return (
            f"{name} was removed in nginx {versions.REMOVED[unknown.name]}, and {this}. Name an older one with --nginx."
        )
    if option and option not in nginx.configured:
        return f"{name} needs an nginx that was built --{option}, as those of nginx.org are. Name one with --nginx."
    if package := package_of(unknown.name):
        return f"{name} belongs to a module that is not installed: get Debian's {package}, or name it with --load."
    return None
