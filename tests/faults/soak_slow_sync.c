/* Preloaded, this makes each sync take 5 ms longer. */
#include <sys/syscall.h>
#include <unistd.h>

static int slowly(long call, int file) {
  usleep(5000);
  return syscall(call, file);
}

int fsync(int file) { return slowly(SYS_fsync, file); }
int fdatasync(int file) { return slowly(SYS_fdatasync, file); }
