// An emulated node's host name, and what keeps its children on it, whatever environment they are given.
#pragma once

#define MOST_CARRIED 32

static long own_name(Real real, long* a, char* into, size_t size) {
  long result = call(real, a);
  if (*settings.host) snprintf(into, size, "%s", settings.host);
  return result;
}

static long looked_up(Real real, long* a) {
  const char* name = (const char*)a[0];
  if (*settings.host && name && starts_with(name, "node-") && isdigit(name[5])) a[0] = (long)"127.0.0.1";
  return call(real, a);
}

static char* carried[MOST_CARRIED];
static int carried_count;
static const char* library;

static void remember_environment(void) {
  Dl_info self;
  library = dladdr(&library, &self) ? self.dli_fname : "";
  carried_count = 0;
  for (char** entry = environ; *entry && carried_count < MOST_CARRIED; entry++)
    if (starts_with(*entry, PREFIX)) carried[carried_count++] = strdup(*entry);
}

// Launch scripts often set PYTHONPATH anew. This runs before Python reads it.
static void put_our_start_first(void) {
  const char *ours = getenv(PREFIX "PYTHONPATH"), *theirs = getenv("PYTHONPATH");
  if (!ours || !interpreter.end || (theirs && starts_with(theirs, ours))) return;
  char* joined;
  if (asprintf(&joined, "PYTHONPATH=%s%s%s", ours, theirs && *theirs ? ":" : "", theirs ? theirs : "") > 0)
    putenv(joined);
}

// It may run in a child of vfork, so it allocates nothing.
static long started(Real real, long* a, int at) {
  char** given = (char**)a[at];
  if (!*settings.log && !*settings.host) return call(real, a);
  int count = 0, next = 0;
  while (given && given[count]) count++;
  char *all[count + MOST_CARRIED + 2], preload[2 * PATH_MAX];
  const char* theirs = "";
  for (int n = 0; n < count; n++) {
    if (starts_with(given[n], "LD_PRELOAD="))
      theirs = strchr(given[n], '=') + 1;
    else
      all[next++] = given[n];
  }
  bool has_us = strstr(theirs, library);
  snprintf(preload, sizeof preload, "LD_PRELOAD=%s%s%s", theirs, has_us || !*theirs ? "" : ":",
           has_us ? "" : library);
  all[next++] = preload;
  for (int n = 0; n < carried_count; n++) {
    size_t name = strcspn(carried[n], "=") + 1;
    bool is_there = false;
    for (int m = 0; m < count; m++) is_there |= strncmp(given[m], carried[n], name) == 0;
    if (!is_there) all[next++] = carried[n];
  }
  all[next] = NULL;
  a[at] = (long)all;
  return call(real, a);
}
