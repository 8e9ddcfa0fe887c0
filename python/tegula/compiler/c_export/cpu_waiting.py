"""The C that runs a CPU kernel whose programs may wait for each other, after `lib/Runtime/Job.cpp`."""

from tegula.backends.faults import MOST_WAITING_PROGRAMS

SUPPORT = """\
#ifndef TEGULA_EXPORT_CPU_WAITING
#define TEGULA_EXPORT_CPU_WAITING
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <time.h>
enum { TEGULA_DEADLOCK = 5 };

typedef struct {
  TegulaEntry *entry;
  size_t scratch_bytes;
  const uint64_t *slots;
  int32_t grid[3];
  TegulaFault *fault;
  /* The mutex guards the rest. The epoch changes when a worker starts or stops spinning. */
  pthread_mutex_t mutex;
  pthread_cond_t all_left;
  int64_t programs, next, epoch;
  int status, workers, extras, stuck;
  clock_t last_claim;
  time_t epoch_start;
} TegulaJob;

typedef struct TegulaWorker {
  int32_t (*pause)(struct TegulaWorker *, int32_t, int64_t); /* These five are the kernel's too. */
  TegulaJob *job;
  int32_t has_worked, iterations;
  void *begin_atomics;
  int32_t spins, looks;
  int64_t position, epoch;
} TegulaWorker;

static inline void *tegula_extra_thread(void *job);

static inline void tegula_next_epoch(TegulaJob *job) {
  ++job->epoch;
  job->stuck = 0;
  job->epoch_start = time(NULL);
}

static inline int tegula_add_threads(TegulaJob *job) {
  int added = 0, wanted = 1 + job->workers / 4;
  pthread_t thread;
  for (; added < wanted && added < job->programs - job->next; ++added, ++job->workers, ++job->extras) {
    if (job->workers >= MOST_PROGRAMS || (job->workers + 1) * (uint64_t)job->scratch_bytes > 1ull << 32 ||
        pthread_create(&thread, NULL, tegula_extra_thread, job))
      break;
    pthread_detach(thread);
  }
  if (added)
    tegula_next_epoch(job);
  job->last_claim = clock();
  return added;
}

static inline int32_t tegula_pause(TegulaWorker *self, int32_t reason, int64_t position) {
  TegulaJob *job = self->job;
  int spins = !self->has_worked && position == self->position, stop, workers;
  if (reason)
    return 0;
  self->has_worked = 0;
  self->position = position;
  pthread_mutex_lock(&job->mutex);
  if (spins != (self->spins > 0))
    tegula_next_epoch(job);
  self->spins = spins ? self->spins + (self->spins < 1 << 30) : 0;
  self->looks = self->epoch == job->epoch ? self->looks + (self->looks < 2) : 0;
  self->epoch = job->epoch;
  job->stuck += spins && self->looks == 1;
  if (job->next < job->programs && job->stuck >= job->workers) {
    if (!tegula_add_threads(job) && time(NULL) - job->epoch_start > 2 && job->status == TEGULA_OK)
      job->status = TEGULA_DEADLOCK;
  } else if (job->next < job->programs && clock() - job->last_claim > CLOCKS_PER_SEC / 100 * job->workers) {
    tegula_add_threads(job); /* A loop that works may be waiting too. */
  }
  stop = job->status != TEGULA_OK;
  workers = job->workers;
  pthread_mutex_unlock(&job->mutex);
  if (self->spins > 1 + 1000 / workers)
    poll(NULL, 0, 1 + workers / 50);
  else if (spins)
    sched_yield();
  return stop;
}

/* Takes the mutex, and keeps it. */
static inline void tegula_work(TegulaJob *job, int is_extra) {
  char *block = (char *)malloc(job->scratch_bytes + 128);
  TegulaWorker *self = block ? (TegulaWorker *)(void *)(block + (-(uintptr_t)block & 63)) : NULL;
  pthread_mutex_lock(&job->mutex);
  job->workers += !is_extra;
  if (!self && job->status == TEGULA_OK)
    job->status = TEGULA_NO_MEMORY;
  while (self && job->status == TEGULA_OK && job->next < job->programs) {
    TegulaFault found;
    const int64_t program = job->next++;
    int failed;
    job->last_claim = clock();
    pthread_mutex_unlock(&job->mutex);
    memset(self, 0, 64);
    self->pause = tegula_pause;
    self->job = job;
    self->has_worked = 1;
    failed = job->entry(job->slots, job->grid, program, program + 1, self, &found);
    pthread_mutex_lock(&job->mutex);
    if (self->spins)
      tegula_next_epoch(job);
    if (failed && job->status == TEGULA_OK) {
      job->status = TEGULA_FAULT;
      if (job->fault)
        *job->fault = found;
    }
    if (is_extra)
      break;
  }
  --job->workers;
  free(block);
}

static inline void *tegula_extra_thread(void *shared) {
  TegulaJob *job = (TegulaJob *)shared;
  tegula_work(job, 1);
  if (--job->extras == 0)
    pthread_cond_signal(&job->all_left);
  pthread_mutex_unlock(&job->mutex);
  return NULL;
}

/* Like tegula_run, but it starts more threads when all that it has are waiting. */
static inline int tegula_run_waiting(TegulaEntry *entry, size_t scratch_bytes, const uint64_t *slots,
                                     int32_t x, int32_t y, int32_t z, TegulaFault *fault) {
  TegulaJob job = {entry, scratch_bytes, slots, {x, y, z}, fault, PTHREAD_MUTEX_INITIALIZER,
                   PTHREAD_COND_INITIALIZER, 0, 0, 1, TEGULA_OK, 0, 0, 0, 0, 0};
  if (x < 0 || y < 0 || z < 0 || __builtin_mul_overflow((int64_t)x * y, (int64_t)z, &job.programs))
    return TEGULA_BAD_ARGUMENT;
#ifdef _OPENMP
#pragma omp parallel if (job.programs > 1)
#endif
  {
    tegula_work(&job, 0);
    pthread_mutex_unlock(&job.mutex);
  }
  pthread_mutex_lock(&job.mutex);
  while (job.extras)
    pthread_cond_wait(&job.all_left, &job.mutex);
  pthread_mutex_unlock(&job.mutex);
  return job.status;
}
#endif
""".replace("MOST_PROGRAMS", str(MOST_WAITING_PROGRAMS))
