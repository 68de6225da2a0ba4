// What the environment asks of this process. files/shim.py writes these variables.
#pragma once

#define PREFIX "MESH_HARNESS_"
#define EXPORT __attribute__((visibility("default")))

static struct {
  char log[PATH_MAX];   // the folder of the log; without it nothing is watched
  char kept[PATH_MAX];  // a folder whose files are copied before they are overwritten or removed
  char host[HOST_NAME_MAX];
  char moves[4 * PATH_MAX];  // lines in pairs: a node-local folder, and this node's copy
} settings;

// Set while we work, so that our own calls go straight through.
static __thread __attribute__((tls_model("initial-exec"))) bool inside;

static void read_setting(char* into, size_t size, const char* name) {
  const char* value = getenv(name);
  snprintf(into, size, "%s", value ? value : "");
}

static void read_settings(void) {
  read_setting(settings.log, sizeof settings.log, PREFIX "FILE_LOG");
  read_setting(settings.kept, sizeof settings.kept, PREFIX "KEPT_FOLDER");
  read_setting(settings.host, sizeof settings.host, PREFIX "HOST");
  read_setting(settings.moves, sizeof settings.moves, PREFIX "NODE_LOCAL");
}

static bool starts_with(const char* text, const char* start) {
  return strncmp(text, start, strlen(start)) == 0;
}

static bool ends_with(const char* text, const char* end) {
  size_t length = strlen(text), tail = strlen(end);
  return length >= tail && strcmp(text + length - tail, end) == 0;
}

// On 64-bit Linux every argument of the calls that we wrap travels in a register of its own, so one
// signature fits them all, with or without "...".
typedef long (*Real)(long, long, long, long, long, long);
#define WRAP(name, result)                                                                    \
  EXPORT long wrap_##name(long, long, long, long, long, long) __asm__(#name);                 \
  long wrap_##name(long first, long second, long third, long fourth, long fifth, long last) { \
    static Real real;                                                                         \
    if (!real) real = (Real)dlsym(RTLD_NEXT, #name);                                          \
    long a[] = {first, second, third, fourth, fifth, last};                                   \
    return result;                                                                            \
  }

static long call(Real real, long* a) { return real(a[0], a[1], a[2], a[3], a[4], a[5]); }

// The addresses of the loaded program or library that holds `address`.
typedef struct {
  uintptr_t address, start, end;
} Extent;

static int find_extent(struct dl_phdr_info* object, size_t size, void* data) {
  (void)size;
  Extent* extent = data;
  for (int n = 0; n < object->dlpi_phnum; n++) {
    extent->start = object->dlpi_addr + object->dlpi_phdr[n].p_vaddr;
    extent->end = extent->start + object->dlpi_phdr[n].p_memsz;
    bool holds = extent->start <= extent->address && extent->address < extent->end;
    if (holds && object->dlpi_phdr[n].p_type == PT_LOAD) return 1;
  }
  extent->start = extent->end = 0;
  return 0;
}

static Extent extent_of(void* address) {
  Extent extent = {(uintptr_t)address, 0, 0};
  dl_iterate_phdr(find_extent, &extent);
  return extent;
}

static Extent interpreter;  // empty unless this is Python

static bool is_native_code(void* caller) {
  return interpreter.end && ((uintptr_t)caller < interpreter.start || (uintptr_t)caller >= interpreter.end);
}
