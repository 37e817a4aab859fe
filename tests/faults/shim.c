// Preloaded into the gateway: logs each file system call below SHIM_ROOT, and makes one go wrong.
//
// While the file SHIM_ARMED exists, calls whose "NAME PATH" matches SHIM_MATCH are counted across
// all threads, and number SHIM_NTH meets SHIM_FAULT. Syncs are only logged: disk.py is the disk.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define REAL(name) ((typeof(&name))dlsym(RTLD_NEXT, #name))
#define NEEDS_ROOM "@(create|mkdir|write|fill|sync|rename)"
#define ONLY_LOOKS "@(open|stat|list|read)"

// It is held from `begin` to `end`, so the log has the calls in their true order.
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static struct { const char *name; char path[4096]; int armed, struck, error; } call;
static int log_file, matched, has_struck;

__attribute__((constructor)) static void open_log(void) {
  log_file = REAL(open)(getenv("SHIM_LOG"), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
}

static int is(const char *pattern, const char *text) { return !fnmatch(pattern, text, FNM_EXTMATCH); }

static long end(long result, long inode, long at, const void *data, size_t size) {
  char head[4300];
  int error = errno;
  int length = sprintf(head, "%s\t%s\t%d\t%d\t%ld\t%ld\t%ld\t%zu\n", call.name, call.path,
                       call.armed, call.struck, result, inode, at, size);
  if (writev(log_file, (struct iovec[]){{head, length}, {(void *)data, size}}, 2) < 0) abort();
  if (call.error >= 0) pthread_mutex_unlock(&turn);
  errno = error;
  return result;
}

// The call's errno, or -1 to be killed before it.
static int fate(void) {
  char text[4200];
  const char *fault = getenv("SHIM_FAULT");
  if (!fault || !call.armed) return 0;
  if (has_struck && is("full", fault)) return is(NEEDS_ROOM, call.name) ? ENOSPC : 0;
  if (has_struck) return is("error_then_kill", fault) && !is(ONLY_LOOKS, call.name) ? -1 : 0;
  sprintf(text, "%s %s", call.name, call.path);
  if (!is(getenv("SHIM_MATCH"), text) || ++matched != atoi(getenv("SHIM_NTH"))) return 0;
  has_struck = call.struck = 1;
  return is("kill", fault) ? -1 : is("full", fault) ? ENOSPC : EIO;
}

// Whether the call is below the root. If so, `end` must follow.
static int begin(const char *name, int file, const char *path) {
  char link[32], full[4096] = "";
  const char *root = getenv("SHIM_ROOT");
  if (!path || *path != '/') {
    sprintf(link, "/proc/self/fd/%d", file);
    if (readlink(link, full, sizeof full / 2) < 0) return 0;
    if (path && *path) strcat(full, "/");
  }
  if (path) strncat(full, path, sizeof full / 2 - 2);
  if (strncmp(full, root, strlen(root))) return 0;
  // Other threads get on while a real disk syncs.
  if (is("sync", name)) usleep(200);
  pthread_mutex_lock(&turn);
  sprintf(call.path, ".%s", full + strlen(root));
  call.name = name, call.struck = 0, call.armed = !access(getenv("SHIM_ARMED"), F_OK);
  if ((call.error = fate()) < 0) {
    call.name = "killed";
    end(-1, 0, 0, NULL, 0);
    kill(getpid(), SIGKILL);
    for (;;) pause();
  }
  return 1;
}

#define OR_FAIL(real) (call.error ? (errno = call.error, -1) : (long)(real))
#define PLAIN(name, file, path, real) \
  (begin(name, file, path) ? end(OR_FAIL(real), 0, 0, NULL, 0) : (long)(real))

static long inode(int file, const char *path) {
  struct stat about;
  int error = errno, failed = fstatat(file, path, &about, AT_EMPTY_PATH);
  errno = error;
  return failed ? 0 : about.st_ino;
}

static int open_at(int folder, const char *path, int flags, va_list rest) {
  int mode = flags & O_CREAT ? va_arg(rest, int) : 0;
  int is_new = flags & O_CREAT && !inode(folder, path);
  if (!begin(is_new ? "create" : flags & O_TRUNC ? "truncate" : "open", folder, path))
    return syscall(SYS_openat, folder, path, flags, mode);
  int file = OR_FAIL(syscall(SYS_openat, folder, path, flags, mode));
  return end(file, inode(file, ""), 0, NULL, 0);
}

int open64(const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  return open_at(AT_FDCWD, path, flags, rest);
}

int openat64(int folder, const char *path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  return open_at(folder, path, flags, rest);
}

static long put(int file, const char *data, size_t size, off_t at) {
  return at < 0 ? syscall(SYS_write, file, data, size) : syscall(SYS_pwrite64, file, data, size, at);
}

static long write_at(int file, const char *data, size_t size, off_t at) {
  int is_zeros = size > 1 && !*data && !memcmp(data, data + 1, size - 1);
  if (!begin(is_zeros ? "fill" : "write", file, NULL)) return put(file, data, size, at);
  // The write that fills the disk gets half of its bytes in.
  if (call.struck && call.error == ENOSPC && size > 1) call.error = 0, size /= 2;
  long done = OR_FAIL(put(file, data, size, at));
  if (at < 0 && done > 0) at = lseek(file, 0, SEEK_CUR) - done;
  return end(done, inode(file, ""), at, data, done < 0 || is_zeros ? 0 : done);
}

ssize_t write(int file, const void *data, size_t size) { return write_at(file, data, size, -1); }

ssize_t pwrite64(int file, const void *data, size_t size, off64_t at) {
  return write_at(file, data, size, at);
}

int ftruncate64(int file, off64_t size) {
  if (!begin("truncate", file, NULL)) return REAL(ftruncate64)(file, size);
  return end(OR_FAIL(REAL(ftruncate64)(file, size)), inode(file, ""), size, NULL, 0);
}

// A folder's entries are logged with its sync, since a blob is renamed without libc.
int fsync(int file) {
  if (!begin("sync", file, NULL)) return REAL(fsync)(file);
  char *entries;
  size_t size;
  FILE *text = open_memstream(&entries, &size);
  int listed = REAL(openat)(file, ".", O_RDONLY | O_DIRECTORY);
  DIR *folder = listed < 0 ? NULL : fdopendir(listed);
  for (struct dirent *entry; folder && (entry = readdir(folder));)
    if (*entry->d_name != '.') fprintf(text, "%s %ld\n", entry->d_name, inode(file, entry->d_name));
  if (folder) closedir(folder);
  fclose(text);
  int result = end(OR_FAIL(0), inode(file, ""), 0, entries, size);
  free(entries);
  return result;
}

int fdatasync(int file) { return fsync(file); }

// sled's flush, which makes nothing durable.
int sync_file_range(int file, off64_t at, off64_t size, unsigned flags) {
  return PLAIN("flush", file, NULL, 0);
}

int mkdir(const char *path, mode_t mode) {
  if (!begin("mkdir", AT_FDCWD, path)) return REAL(mkdir)(path, mode);
  int result = OR_FAIL(REAL(mkdir)(path, mode));
  return end(result, inode(AT_FDCWD, path), 0, NULL, 0);
}

int rename(const char *from, const char *to) {
  if (!begin("rename", AT_FDCWD, to)) return REAL(rename)(from, to);
  int result = OR_FAIL(REAL(rename)(from, to));
  return end(result, inode(AT_FDCWD, to), 0, from, strlen(from));
}

int unlinkat(int folder, const char *path, int flags) {
  return PLAIN("remove", folder, path, REAL(unlinkat)(folder, path, flags));
}

int unlink(const char *path) { return unlinkat(AT_FDCWD, path, 0); }

int rmdir(const char *path) { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }

ssize_t read(int file, void *data, size_t size) {
  return PLAIN("read", file, NULL, syscall(SYS_read, file, data, size));
}

ssize_t pread64(int file, void *data, size_t size, off64_t at) {
  return PLAIN("read", file, NULL, syscall(SYS_pread64, file, data, size, at));
}

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *about) {
  return PLAIN("stat", folder, path, syscall(SYS_statx, folder, path, flags, mask, about));
}

DIR *opendir(const char *path) {
  if (!begin("list", AT_FDCWD, path)) return REAL(opendir)(path);
  DIR *folder = call.error ? (errno = call.error, NULL) : REAL(opendir)(path);
  end(folder ? 0 : -1, 0, 0, NULL, 0);
  return folder;
}
