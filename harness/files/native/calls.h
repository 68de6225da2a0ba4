// What each kind of call on files adds to the log.
#pragma once

#define MOST_DESCRIPTORS 65536
#define REMEMBERED_CHECKS 1024

enum { UNWATCHED, REPLACES, APPENDS, UPDATES };
enum { ABSENT, A_FILE, A_FOLDER };

static struct {
  unsigned char way;
  bool locked, syncs;
  bool once;  // of a log, only the first write is noted
  long size;  // as last logged
} opened[MOST_DESCRIPTORS];

static void catch_raw_renames(void* caller);

static bool is_small(int descriptor) { return descriptor >= 0 && descriptor < MOST_DESCRIPTORS; }

static long moved(Real real, long* a, int folder, long* name) {
  Path path;
  if (*settings.moves) locate(&path, folder, name);
  return call(real, a);
}

// A poll repeats itself, and only a new answer is news.
static bool is_news(const char* name, const struct stat* found) {
  static uint64_t seen[REMEMBERED_CHECKS];
  uint64_t hash = 5381 + is_background();
  while (*name) hash = hash * 33 + (unsigned char)*name++;
  uint64_t answer = hash ^ (found->st_ino << 32) ^ (uint64_t)found->st_ctim.tv_nsec;
  return __atomic_exchange_n(&seen[hash % REMEMBERED_CHECKS], answer, __ATOMIC_RELAXED) != answer;
}

static long checked(Real real, long* a, int folder, long* name, void* caller) {
  Path path;
  const char* given = (const char*)*name;
  if (given && ends_with(given, "/torch/version.py")) mesh_harness_note("imports torch", 0, "", "");
  locate(&path, folder, name);
  long result = call(real, a);
  // torch.save looks whether the folder is there, but only to word its error.
  bool is_a_choice = !is_native_code(caller);
  if (!path.watched || !(is_a_choice || path.kept) || !can_log()) return result;
  int error = errno;
  struct stat found = {0};
  int kind = syscall(SYS_newfstatat, AT_FDCWD, path.name, &found, 0) < 0 || (int)result < 0 ? ABSENT
             : S_ISDIR(found.st_mode)                                                       ? A_FOLDER
                                                                                            : A_FILE;
  if (kind == ABSENT) found = (struct stat){0};
  if (is_news(path.name, &found)) {
    int how = ALONE | (kind == A_FILE || !is_a_choice ? PLAIN : for_a_look());
    begin(how);
    add(is_a_choice ? "check" : "native check", kind, path.name, "");
    end(how);
  }
  errno = error;
  return result;
}

static void note_opening(int descriptor, Path* path, int flags, const struct stat* before) {
  if (descriptor < 0) {
    if (errno == ENOENT || errno == EEXIST) add("check", errno == EEXIST ? A_FILE : ABSENT, path->name, "");
    if (path->kept) add("failed", 0, path->name, "");
    return;
  }
  name_of(descriptor, path->name);
  if ((flags & O_ACCMODE) == O_RDONLY && before) {
    add(S_ISDIR(before->st_mode) ? "list" : "read", 0, path->name, "");
    return;
  }
  int way = flags & O_APPEND ? APPENDS : flags & (O_TRUNC | O_EXCL) ? REPLACES : UPDATES;
  bool loses = before && before->st_size && (flags & O_TRUNC);
  bool only_adds = way == APPENDS && (flags & O_ACCMODE) == O_WRONLY;
  const char* keeps = flags & (O_TRUNC | O_EXCL) ? "" : only_adds ? "appends" : "updates";
  add(!before          ? "create"
      : loses          ? "truncate"
      : way == UPDATES ? "update"
                       : "reopen",
      (flags & O_EXCL) || !(flags & O_CREAT), path->name, keeps);
  if (is_small(descriptor) && (way != UPDATES || path->kept)) {
    opened[descriptor].once = way == APPENDS && !path->kept;
    opened[descriptor].way = (unsigned char)way;
    opened[descriptor].size = before && !loses ? before->st_size : 0;
    opened[descriptor].syncs = flags & O_DSYNC;
  }
}

enum { GIVES_DESCRIPTOR, GIVES_FILE, GIVES_DIR };

static long opening(Real real, long* a, int folder, long* name, int flags, int gives, void* caller) {
  Path path;
  struct stat before;
  locate(&path, folder, name);
  if ((flags & O_EXCL) && (path.watched || *name == (long)path.name)) catch_raw_renames(caller);
  if (!path.watched || (flags & O_PATH) || (flags & O_TMPFILE) == O_TMPFILE || !can_log())
    return call(real, a);
  bool writes = (flags & O_ACCMODE) != O_RDONLY;
  int how = ALONE | (writes ? WITH_STACK : for_a_look());
  begin(how);
  bool exists = stat(path.name, &before) == 0;
  if (exists && !S_ISREG(before.st_mode) && !S_ISDIR(before.st_mode)) {  // opening a pipe may block
    end(how);
    return call(real, a);
  }
  if (writes && !(flags & O_APPEND)) keep(&path);
  long result = call(real, a);
  int descriptor = gives == GIVES_DESCRIPTOR ? (int)result
                   : !result                 ? -1
                   : gives == GIVES_FILE     ? fileno((FILE*)result)
                                             : dirfd((DIR*)result);
  note_opening(descriptor, &path, flags, exists ? &before : NULL);
  end(how);
  return result;
}

static int flags_of(const char* mode) {
  int access = strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY;
  return access |
         (*mode == 'w'   ? O_CREAT | O_TRUNC
          : *mode == 'a' ? O_CREAT | O_APPEND
                         : 0) |
         (strchr(mode, 'x') ? O_EXCL : 0);
}

static void note_on(int descriptor, const char* kind, long number) {
  char name[PATH_MAX];
  int error = errno;
  if (can_log() && name_of(descriptor, name) && !is_ours(name)) mesh_harness_note(kind, number, name, "");
  errno = error;
}

// stdio and mmap write unseen, so a file's size is looked at again when it is synced or closed.
static void note_size(int descriptor, bool has_written) {
  struct stat now;
  if (!is_small(descriptor) || !opened[descriptor].way || !can_log()) return;
  if (syscall(SYS_fstat, descriptor, &now) < 0 || !now.st_nlink) return;
  if (!has_written && now.st_size == opened[descriptor].size) return;
  opened[descriptor].size = now.st_size;
  note_on(descriptor, opened[descriptor].way == REPLACES ? "write" : "write in place", now.st_size);
  if (opened[descriptor].syncs) note_on(descriptor, "sync", 0);
  if (opened[descriptor].once) opened[descriptor].way = UNWATCHED;
}

static long written(Real real, long* a) {
  long result = call(real, a);
  if (result > 0) note_size((int)a[0], true);
  return result;
}

static long synced(Real real, long* a) {
  long result = call(real, a);
  note_size((int)a[0], false);
  if (*settings.kept) note_on((int)a[0], "sync", 0);
  return result;
}

static long closed(Real real, long* a, int descriptor, FILE* file) {
  if (is_small(descriptor) && (opened[descriptor].way || opened[descriptor].locked) && can_log()) {
    if (file) fflush(file);
    note_size(descriptor, false);
    if (opened[descriptor].locked) note_on(descriptor, "unlock", 0);
    memset(&opened[descriptor], 0, sizeof *opened);
  }
  return call(real, a);
}

static long locked(Real real, long* a, bool unlocks) {
  int descriptor = (int)a[0];
  if (unlocks) note_on(descriptor, "unlock", 0);
  long result = call(real, a);
  if ((int)result == 0 && is_small(descriptor) && can_log()) {
    opened[descriptor].locked = !unlocks;
    if (!unlocks) note_on(descriptor, "lock", 0);
  }
  return result;
}

static long controlled(Real real, long* a) {
  int command = (int)a[1];
  bool locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW;
  return locks ? locked(real, a, ((struct flock*)a[2])->l_type == F_UNLCK) : call(real, a);
}

// Makes or removes the name `path`. `other` is where a rename or a link comes from.
static long changed(Real real, long* a, const char* kind, const Path* path, const char* other) {
  if (!path->watched || !can_log()) return call(real, a);
  begin(WITH_STACK | ALONE);
  keep(path);
  bool was_there = access(path->name, F_OK) == 0;
  long result = call(real, a);
  if ((int)result == 0)
    add(kind, was_there, path->name, other);
  else if (errno == EEXIST && strcmp(kind, "mkdir") == 0)
    add("mkdir again", 0, path->name, "");
  else if (errno == EEXIST || errno == ENOENT)
    add("check", errno == EEXIST ? A_FILE : ABSENT, path->name, "");
  if ((int)result != 0 && path->kept) add("failed", 0, path->name, other);
  end(WITH_STACK | ALONE);
  return result;
}

static long change(Real real, long* a, const char* kind, int folder, long* name, const char* other) {
  Path path;
  locate(&path, folder, name);
  return changed(real, a, kind, &path, other);
}

static long change_from(Real real, long* a, const char* kind, int old_in, long* old, int new_in, long* new) {
  Path from, to;
  *from.name = *to.name = 0;
  locate(&from, old_in, old);
  locate(&to, new_in, new);
  to.watched = (to.watched || from.watched) && *to.name;
  if (from.kept && !to.kept && can_log()) begin(PLAIN), keep(&from), end(PLAIN);
  return changed(real, a, kind, &to, from.name);
}
