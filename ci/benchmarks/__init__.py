"""The measurements behind docs/figures.md. Run them with ci/bench."""
