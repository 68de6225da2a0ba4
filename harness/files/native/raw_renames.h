// Rust's tempfile, which safetensors saves through, renames by a system call that passes libc by.
// So once a library has made a temporary file, the kernel is asked to hand its renames to us.
#pragma once

#if defined(__x86_64__)
#define ARGUMENT(context, n) \
  (context)->uc_mcontext.gregs[(int[]){REG_RDI, REG_RSI, REG_RDX, REG_R10, REG_R8}[n]]
#define RESULT(context) (context)->uc_mcontext.gregs[REG_RAX]
#else
#define ARGUMENT(context, n) (long)(context)->uc_mcontext.regs[n]
#define RESULT(context) (context)->uc_mcontext.regs[0]
#endif

static long rename_now(long a, long b, long c, long d, long flags, long unused) {
  (void)unused;
  return syscall(SYS_renameat2, a, b, c, d, flags);
}

static void on_raw_rename(int number, siginfo_t* info, void* data) {
  (void)number;
  ucontext_t* context = data;
  long a[6] = {0};
  for (int n = 0; n < (info->si_syscall == SYS_renameat2 ? 5 : 4); n++) a[n] = ARGUMENT(context, n);
  int error = errno;
  RESULT(context) = change_from(rename_now, a, "rename", (int)a[0], &a[1], (int)a[2], &a[3]) < 0 ? -errno : 0;
  errno = error;
}

#define LOAD(field, offset) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field) + offset)
#define JUMP(test, value, if_so, if_not) BPF_JUMP(BPF_JMP | test | BPF_K, (uint32_t)(value), if_so, if_not)

static void catch_raw_renames(void* caller) {
  static void* handled[16];
  int free = 0;
  for (; free < 16 && handled[free]; free++)
    if (handled[free] == caller) return;
  if (free == 16 || !is_native_code(caller)) return;
  handled[free] = caller;
  Extent code = extent_of(caller);
  struct sock_filter steps[] = {
      LOAD(nr, 0),
      JUMP(BPF_JEQ, SYS_renameat, 1, 0),
      JUMP(BPF_JEQ, SYS_renameat2, 0, 6),
      LOAD(instruction_pointer, 4),
      JUMP(BPF_JEQ, code.start >> 32, 0, 4),
      LOAD(instruction_pointer, 0),
      JUMP(BPF_JGE, code.start, 0, 2),
      JUMP(BPF_JGE, code.end, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
  sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = on_raw_rename, .sa_flags = SA_SIGINFO}, NULL);
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_TSYNC, &filter);
}
