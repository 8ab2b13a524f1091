"""Restricts a command between fork and exec. The supervisor loads these files, so they import little.

No mechanism of the kernel is enough alone, and few machines have them all, so they are stacked:

1. `mounts` makes every file system read-only, and lays throwaway layers over some folders. It needs namespaces.
2. `landlock` forbids writes too and, in later kernels, signals and unix sockets. It needs no privilege.
3. `seccomp` stops at the system calls that those two leave open here, and the `referee` allows or refuses each.

The command also loses the capabilities with which root could undo any of this.
"""
