"""What the allocators in a process hold: glibc's malloc, ASan's, and LuaJIT's collected heap."""
