"""Has nginx load a new module once, to learn whether it can, and which other modules it needs first."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from proberlib.building import failures
from proberlib.building.recipe import UNDEFINED_SYMBOL, Recipe
from proberlib.building.workshop import NeedsStaticBuild, Workshop

# nginx stops at this word, so it opens no file and no socket.
_END = "all_modules_are_loaded"
_FOR_A_STATIC_BUILD = {
    "is already loaded": "this nginx has a module of that name built in",
    "is not binary compatible": "this nginx does not accept it as a dynamic module",
    'unknown directive "load_module"|is not supported on this platform': "this nginx loads no dynamic modules",
}


def modules_needed(
    recipe: Recipe, files: Sequence[Path], workshop: Workshop, provide: Callable[[str], Path | None]
) -> list[Path]:
    """In load order. `provide` gives the module that defines a symbol. Raises BuildFailed, NeedsStaticBuild."""
    needed: list[Path] = []
    while complaint := _try_to_load(recipe, [*needed, *files], workshop):
        for pattern, reason in _FOR_A_STATIC_BUILD.items():
            if re.search(pattern, complaint):
                raise NeedsStaticBuild(reason)
        undefined = UNDEFINED_SYMBOL.search(complaint)
        if not undefined:
            raise failures.failure(recipe, f"nginx cannot load it: {complaint}")
        provider = provide(undefined[1])
        if provider is None or provider in needed:
            raise failures.failure(
                recipe,
                f"it uses {undefined[1]}, which neither it nor this nginx defines\n"
                "add the source file or the library to its `config`, or first --load the module that defines it",
            )
        needed.insert(0, provider)
    return needed


def _try_to_load(recipe: Recipe, modules: Sequence[Path], workshop: Workshop) -> str | None:
    """What nginx says against them."""
    quoted = [re.sub(r'["\\]', r"\\\g<0>", str(module)) for module in modules]
    conf = workshop.work / "load.conf"
    conf.write_text("".join(f'load_module "{path}";\n' for path in quoted) + f"{_END};\n", errors="surrogateescape")
    output = workshop.shell.run([str(recipe.nginx.path), "-t", "-p", ".", "-c", conf.name], workshop.work).output
    if _END in output:
        return None
    emergency = re.search(r"\[emerg\] (?:\d+#\d+: )?(.*?)(?: in \S*load\.conf:\d+)?$", output, re.MULTILINE)
    complaint = emergency[1] if emergency else output.strip() or "it ended without a word"
    return complaint.replace(f"{workshop.work}/nginx/objs/", "")
