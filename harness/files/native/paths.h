// Gives each path one name, moves it to this node's copy, and says whether it is worth watching.
#pragma once

#define COPIES "/.mesh-harness-nodes"

typedef struct {
  char name[2 * PATH_MAX];
  bool watched, kept;
} Path;

static bool is_under(const char* path, const char* folder, size_t length) {
  return length && strncmp(path, folder, length) == 0 && (path[length] == '/' || !path[length]);
}

static bool is_kept(const char* path) { return is_under(path, settings.kept, strlen(settings.kept)); }

static bool is_ours(const char* path) { return strstr(path, "/mesh-harness-run-"); }

// The system's files and Python's modules, which nobody saves into and every import looks at.
static bool is_noise(const char* path) {
  static const char* const starts[] = {"/proc/",    "/sys/",       "/etc/",           "/lib",
                                       "/usr/lib/", "/usr/share/", "/usr/local/lib/", NULL};
  static const char* const parts[] = {"/site-packages", "/dist-packages", "/__pycache__", "/lib/python3",
                                      NULL};
  if (is_kept(path)) return false;
  for (int n = 0; starts[n]; n++)
    if (starts_with(path, starts[n])) return true;
  for (int n = 0; parts[n]; n++)
    if (strstr(path, parts[n])) return true;
  bool is_device = starts_with(path, "/dev/") && !starts_with(path, "/dev/shm/");
  return is_device || is_ours(path) || ends_with(path, ".py") || ends_with(path, ".so");
}

static bool name_of(int descriptor, char* name) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
  ssize_t length = readlink(link, name, PATH_MAX - 1);
  name[length < 0 ? 0 : length] = 0;
  return name[0] == '/';
}

// Follows links in as much of its folder as exists, but not in the last part. The root is "".
static void resolve(char* path, char* name) {
  char* slash = strrchr(path, '/');
  while (slash > path && !slash[1]) *slash = 0, slash = strrchr(path, '/');
  *slash = 0;
  if (!*path)
    *name = 0;
  else if (!realpath(path, name))
    resolve(path, name);
  if (strcmp(name, "/") == 0) *name = 0;
  if (strcmp(slash + 1, "..") == 0) {
    if (*name) *strrchr(name, '/') = 0;
  } else if (slash[1] && strcmp(slash + 1, ".") != 0) {
    strcat(strcat(name, "/"), slash + 1);
  }
}

static bool move_to_this_node(char* name) {
  if (strstr(name, COPIES) || is_ours(name)) return false;
  for (const char* folder = settings.moves; *folder;) {
    const char* copy = strchr(folder, '\n') + 1;
    size_t old = (size_t)(copy - 1 - folder), new = strcspn(copy, "\n");
    if (is_under(name, folder, old)) {
      memmove(name + new, name + old, strlen(name + old) + 1);
      memcpy(name, copy, new);
      return true;
    }
    folder = copy + new + 1;
  }
  return false;
}

// `argument` holds a path as the program gave it. If that is node-local, it is changed.
static void locate(Path* path, int folder, long* argument) {
  const char* given = (const char*)*argument;
  char whole[2 * PATH_MAX] = "";
  path->watched = path->kept = false;
  if (inside || !given || !*given || strlen(given) >= PATH_MAX) return;
  if (!*settings.moves && (!*settings.log || (*given == '/' && is_noise(given)))) return;
  inside = true;
  int error = errno;
  if (*given == '/' || (folder == AT_FDCWD ? getcwd(whole, PATH_MAX) != NULL : name_of(folder, whole))) {
    resolve(strcat(strcat(whole, "/"), given), path->name);
    if (move_to_this_node(path->name)) *argument = (long)path->name;
    path->watched = *settings.log && *path->name && !is_noise(path->name);
    path->kept = path->watched && is_kept(path->name);
  }
  errno = error;
  inside = false;
}
