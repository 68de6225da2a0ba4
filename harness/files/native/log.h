// The log that all processes of a run append to. files/events.py reads it.
#pragma once

#define HIGH_DESCRIPTOR 900           // out of the way of a program that closes all, and then opens its own
#define MOST_LOOKS_WITH_A_STACK 2000  // a stack costs half a millisecond, too much for a data set's files

static pid_t process;
static int log_file = -1, stack_file = -1, stack_signal, looks;
static sighandler_t write_stack;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static char stack[1 << 15];

// A child of vfork shares our memory, and must leave it alone.
static bool can_log(void) { return !inside && *settings.log && getpid() == process; }

static int moved_high(int descriptor) {
  int high = fcntl(descriptor, F_DUPFD_CLOEXEC, HIGH_DESCRIPTOR);
  if (high < 0) return descriptor;
  close(descriptor);
  return high;
}

static void open_log(void) {
  char name[PATH_MAX + 8];
  snprintf(name, sizeof name, "%s/log", settings.log);
  log_file = moved_high(open(name, O_WRONLY | O_APPEND | O_CLOEXEC));
}

static void do_nothing(int number) { (void)number; }

static sighandler_t handler_of(int number) {
  struct sigaction action;
  return sigaction(number, NULL, &action) < 0 ? do_nothing : action.sa_handler;
}

// Python's faulthandler writes a thread's stack without the GIL, which native code may not have.
// Its handler is called, not raised: Lightning resets every signal, and this one would then kill.
static void take_stack(void) {
  if (handler_of(stack_signal) == do_nothing || lseek(stack_file, 0, SEEK_SET) < 0) return;
  write_stack(stack_signal);
  size_t written = (size_t)lseek(stack_file, 0, SEEK_CUR);
  ssize_t length = pread(stack_file, stack, written < sizeof stack ? written : sizeof stack - 1, 0);
  stack[length < 0 ? 0 : length] = 0;
}

enum { PLAIN = 0, WITH_STACK = 1, ALONE = 2 };

// Under ALONE, a call and its entry are one step for all processes, so the log has their true order.
static void begin(int how) {
  inside = true;
  pthread_mutex_lock(&turn);
  *stack = 0;
  if ((how & WITH_STACK) && write_stack) take_stack();
  while ((how & ALONE) && flock(log_file, LOCK_EX) < 0 && errno == EINTR) continue;
}

static void end(int how) {
  int error = errno;
  if (how & ALONE) flock(log_file, LOCK_UN);
  pthread_mutex_unlock(&turn);
  errno = error;
  inside = false;
}

static int for_a_look(void) { return looks++ < MOST_LOOKS_WITH_A_STACK ? WITH_STACK : PLAIN; }

static bool is_background(void) { return syscall(SYS_gettid) != process; }

static void add(const char* kind, long number, const char* path, const char* other) {
  int error = errno;
  char head[96];
  int length =
      snprintf(head, sizeof head, "%s%c%d%c%d%c%ld", kind, 0, process, 0, is_background(), 0, number);
  struct iovec fields[] = {{head, (size_t)length + 1},
                           {(char*)path, strlen(path) + 1},
                           {(char*)other, strlen(other) + 1},
                           {stack, strlen(stack) + 1}};
  if (writev(log_file, fields, 4) < 0 && errno == EBADF) {
    open_log();
    (void)!writev(log_file, fields, 4);
  }
  errno = error;
}

EXPORT void mesh_harness_note(const char* kind, long number, const char* path, const char* other) {
  if (!can_log()) return;
  begin(PLAIN);
  add(kind, number, path, other);
  end(PLAIN);
}

// Copies a file whose contents are about to be lost.
static void keep(const Path* path) {
  static int count;
  struct stat found;
  if (!path->kept || lstat(path->name, &found) < 0 || !S_ISREG(found.st_mode)) return;
  char name[PATH_MAX + 64];
  snprintf(name, sizeof name, "%s/kept-%d-%d", settings.log, process, count++);
  int from = open(path->name, O_RDONLY | O_CLOEXEC), to = open(name, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  ssize_t copied;
  while ((copied = sendfile(to, from, NULL, 1 << 30)) > 0) continue;
  close(from), close(to);
  if (copied == 0) add("kept", 0, path->name, name);
}

// A fork needs files of its own, as a lock and an offset belong to the open file.
static void start_log(void) {
  inside = true;
  process = getpid();
  pthread_mutex_init(&turn, NULL);
  if (log_file >= 0) close(log_file);
  log_file = -1;
  if (*settings.log) open_log();
  if (stack_file >= 0) {
    int own = memfd_create("stack", MFD_CLOEXEC);
    dup3(own, stack_file, O_CLOEXEC);
    close(own);
  }
  inside = false;
  mesh_harness_note("born", getppid(), "", "");
}

// Gives the descriptor for `faulthandler.register`.
EXPORT int mesh_harness_stacks_by(int number) {
  if (stack_file < 0) {
    stack_file = moved_high(memfd_create("stack", MFD_CLOEXEC));
    signal(number, do_nothing);  // which Python puts back as it exits
    stack_signal = number;
  }
  return stack_file;
}

EXPORT void mesh_harness_stacks_registered(void) {
  if (!write_stack) write_stack = handler_of(stack_signal);
}
