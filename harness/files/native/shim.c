// Preloaded into every process of a run. It logs calls on files, moves node-local paths, and names the node.
//
// ptrace and namespaces would see more, but containers and Ubuntu forbid them to plain users. What this
// misses is a statically linked program, and a system call that is made without libc.

#define _GNU_SOURCE
#include <ctype.h>
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/utsname.h>
#include <ucontext.h>
#include <unistd.h>

// clang-format off
#include "settings.h"
#include "paths.h"
#include "log.h"
#include "calls.h"
#include "raw_renames.h"
#include "node.h"

#define CALLER __builtin_return_address(0)
#define AND_64(name, result) WRAP(name, result) WRAP(name##64, result)
#define HERE(n) AT_FDCWD, &a[n]    // the path is argument n
#define AT(n) (int)a[n], &a[n + 1]  // it follows the descriptor of its folder
#define OPEN(where, flags, gives) opening(real, a, where, (int)(flags), gives, CALLER)

AND_64(open, OPEN(HERE(0), a[1], GIVES_DESCRIPTOR))
AND_64(openat, OPEN(AT(0), a[2], GIVES_DESCRIPTOR))
AND_64(creat, OPEN(HERE(0), O_WRONLY | O_CREAT | O_TRUNC, GIVES_DESCRIPTOR))
AND_64(fopen, OPEN(HERE(0), flags_of((char*)a[1]), GIVES_FILE))
WRAP(__open_2, OPEN(HERE(0), a[1], GIVES_DESCRIPTOR))
WRAP(__open64_2, OPEN(HERE(0), a[1], GIVES_DESCRIPTOR))
WRAP(__openat_2, OPEN(AT(0), a[2], GIVES_DESCRIPTOR))
WRAP(__openat64_2, OPEN(AT(0), a[2], GIVES_DESCRIPTOR))
WRAP(opendir, OPEN(HERE(0), O_RDONLY, GIVES_DIR))

WRAP(write, written(real, a))
WRAP(writev, written(real, a))
AND_64(pwrite, written(real, a))
WRAP(fsync, synced(real, a))
WRAP(fdatasync, synced(real, a))
WRAP(sync, (mesh_harness_note("sync", 0, "", ""), call(real, a)))
WRAP(close, closed(real, a, (int)a[0], NULL))
WRAP(fclose, closed(real, a, fileno((FILE*)a[0]), (FILE*)a[0]))

WRAP(flock, locked(real, a, a[1] & LOCK_UN))
AND_64(lockf, locked(real, a, (int)a[1] == F_ULOCK))
AND_64(fcntl, controlled(real, a))

WRAP(mkdir, change(real, a, "mkdir", HERE(0), ""))
WRAP(mkdirat, change(real, a, "mkdir", AT(0), ""))
WRAP(unlink, change(real, a, "remove", HERE(0), ""))
WRAP(unlinkat, change(real, a, "remove", AT(0), ""))
WRAP(rmdir, change(real, a, "remove", HERE(0), ""))
WRAP(remove, change(real, a, "remove", HERE(0), ""))
WRAP(symlink, change(real, a, "symlink", HERE(1), (char*)a[0]))
WRAP(symlinkat, change(real, a, "symlink", AT(1), (char*)a[0]))
WRAP(link, change_from(real, a, "link", HERE(0), HERE(1)))
WRAP(linkat, change_from(real, a, "link", AT(0), AT(2)))
WRAP(rename, change_from(real, a, "rename", HERE(0), HERE(1)))
WRAP(renameat, change_from(real, a, "rename", AT(0), AT(2)))
WRAP(renameat2, change_from(real, a, "rename", AT(0), AT(2)))

// Which of these glibc exports depends on its age, and dlsym cannot find those that it has retired.
static long stat_at(long folder, long path, long into, long flags, long e, long f) {
  return syscall(SYS_newfstatat, folder, path, into, flags, e, f);
}
#define STAT(folder, n, flags) \
  ({ long b[6] = {folder, a[n], a[n + 1], flags}; checked(stat_at, b, (int)b[0], &b[1], CALLER); })
AND_64(stat, STAT(AT_FDCWD, 0, 0))
AND_64(lstat, STAT(AT_FDCWD, 0, AT_SYMLINK_NOFOLLOW))
AND_64(fstatat, STAT(a[0], 1, a[3]))
AND_64(__xstat, STAT(AT_FDCWD, 1, 0))
AND_64(__lxstat, STAT(AT_FDCWD, 1, AT_SYMLINK_NOFOLLOW))
AND_64(__fxstatat, STAT(a[1], 2, a[4]))
WRAP(statx, checked(real, a, AT(0), CALLER))
WRAP(access, checked(real, a, HERE(0), CALLER))
WRAP(eaccess, checked(real, a, HERE(0), CALLER))
WRAP(faccessat, checked(real, a, AT(0), CALLER))

#define MOVED(name) WRAP(name, moved(real, a, HERE(0)))
#define MOVED_AT(name) WRAP(name, moved(real, a, AT(0)))
MOVED(chdir) MOVED(chmod) MOVED(chown) MOVED(lchown) MOVED(mkfifo) MOVED(readlink) MOVED(truncate)
MOVED(truncate64) MOVED(utime) MOVED(utimes) MOVED(statfs) MOVED(statfs64) MOVED(statvfs) MOVED(statvfs64)
MOVED(getxattr) MOVED(lgetxattr) MOVED(setxattr) MOVED(lsetxattr) MOVED(listxattr) MOVED(llistxattr)
MOVED_AT(fchmodat) MOVED_AT(fchownat) MOVED_AT(readlinkat) MOVED_AT(utimensat)

WRAP(gethostname, own_name(real, a, (char*)a[0], (size_t)a[1]))
WRAP(uname, own_name(real, a, ((struct utsname*)a[0])->nodename, HOST_NAME_MAX))
WRAP(getaddrinfo, looked_up(real, a))
WRAP(gethostbyname, looked_up(real, a))
WRAP(gethostbyname_r, looked_up(real, a))

// Having waited for a child orders what it did.
static long waited(long result) {
  if ((int)result > 0) mesh_harness_note("join", 0, "", "");
  return result;
}
WRAP(waitpid, waited(call(real, a)))
WRAP(wait4, waited(call(real, a)))
WRAP(system, ({ long status = call(real, a); waited(1); status; }))

WRAP(execve, started(real, a, 2))
WRAP(execvpe, started(real, a, 2))
WRAP(posix_spawn, started(real, a, 5))
WRAP(posix_spawnp, started(real, a, 5))
EXPORT int execv(const char* path, char* const arguments[]) { return execve(path, arguments, environ); }
EXPORT int execvp(const char* file, char* const arguments[]) { return execvpe(file, arguments, environ); }
// clang-format on

// A rank that a server has forked calls this again, once it has its run's environment.
EXPORT void mesh_harness_configure(void) {
  read_settings();
  remember_environment();
  start_log();
}

__attribute__((constructor)) static void start(void) {
  interpreter = extent_of(dlsym(RTLD_DEFAULT, "Py_Initialize"));
  put_our_start_first();
  mesh_harness_configure();
  pthread_atfork(NULL, NULL, start_log);
  // Look these up now, which takes a lock that a child of vfork must not.
  inside = true;
  execve("", (char*[]){"", NULL}, environ), close(-1), (void)!write(-1, "", 0), fcntl(-1, F_GETFD);
  inside = false;
  errno = 0;
}
