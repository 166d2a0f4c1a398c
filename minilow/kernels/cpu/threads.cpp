#include "threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>

#if __has_include(<pthread.h>) && !defined(_WIN32)
#include <pthread.h>
#define MINILOW_HAS_FORK
#endif

namespace minilow {
namespace {

constexpr double CYCLES_PER_THREAD = 5000;  // less than this does not pay for handing work over
// A worker stays awake across the Python code between two kernels, since waking costs about as much.
constexpr std::chrono::microseconds STAY_AWAKE(500);

// One turn of a wait. The first turns stay on the core, since a system call takes longer than a small task.
void relax(int& turns) {
    if (turns > 1000) return std::this_thread::yield();
    turns++;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

// What a thread keeps of its scratch memory after a job, and what all the pool's threads keep together.
constexpr Index KEPT_EACH = 1 << 20, KEPT_IN_ALL = 32 << 20;
thread_local std::unique_ptr<char[]> buffer;
thread_local Index capacity = -1;
thread_local bool unsplit = false;
std::atomic<int> thread_count{1};

struct Job {
    Index count;
    int threads;
    void (*task)(const void*, Index);
    const void* context;
    // The caller takes tasks from the front and workers from the back, so that each tends to meet the same
    // part of an array again in the next kernel, in its own cache.
    std::atomic<Index> taken{0}, taken_from_back{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};

    void work(bool from_back) {
        try {
            for (Index front = 0; taken++ < count;) task(context, from_back ? count - ++taken_from_back : front++);
        } catch (...) {
            if (!failed.exchange(true)) error = std::current_exception();
        }
        if (capacity > std::min(KEPT_EACH, KEPT_IN_ALL / thread_count)) buffer.reset(), capacity = -1;
    }
};

class Pool {
public:
    // Returns false, having done nothing, if another thread is using the pool.
    bool run(Job& job) {
        if (in_use.exchange(true)) return false;
        grow(job.threads - 1);
        current = &job;
        generation++;
        if (sleepers > 0) {
            std::lock_guard<std::mutex> lock(mutex);
            wake.notify_all();
        }
        job.work(false);
        // Only workers that took part are waited for, never one that has yet to wake.
        current = nullptr;
        for (int turns = 0; visitors > 0;) relax(turns);
        in_use = false;
        return true;
    }

private:
    void grow(int wanted) {
        try {
            for (; workers < wanted; workers++) std::thread(&Pool::serve, this, workers + 1).detach();
        } catch (const std::exception&) {
            // Out of threads: those that exist do all the tasks.
        }
    }

    void serve(int number) {
        bool wanted = true;
        for (std::uint64_t seen = 0;;) {
            const auto deadline = std::chrono::steady_clock::now() + STAY_AWAKE;
            for (int turns = 0; wanted && generation == seen && std::chrono::steady_clock::now() < deadline;)
                relax(turns);
            if (generation == seen) {
                std::unique_lock<std::mutex> lock(mutex);
                sleepers++;
                wake.wait(lock, [&] { return generation != seen; });
                sleepers--;
            }
            seen = generation;
            visitors++;
            if (Job* job = current; job && (wanted = number < job->threads)) job->work(true);
            visitors--;
        }
    }

    std::atomic<bool> in_use{false};
    std::atomic<Job*> current{nullptr};
    std::atomic<std::uint64_t> generation{0};
    std::atomic<int> sleepers{0}, visitors{0};
    int workers = 0;
    std::mutex mutex;
    std::condition_variable wake;
};


// Never destroyed, since detached workers refer to it. A forked child has no workers, so it starts anew.
Pool* pool = [] {
#ifdef MINILOW_HAS_FORK
    pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
#endif
    return new Pool;
}();

}  // namespace

void set_num_threads(int count) {
    require(count >= 1, "the number of threads must be at least 1");
    thread_count = count;
}

int threads_for(double cycles) {
    return unsplit ? 1 : int(std::clamp(cycles / CYCLES_PER_THREAD, 1.0, double(thread_count)));
}

Unsplit::Unsplit(bool on) : before(unsplit) { unsplit = on; }
Unsplit::~Unsplit() { unsplit = before; }

void run_tasks(Index count, int threads, void (*task)(const void*, Index), const void* context) {
    Job job{count, int(std::min<Index>(threads, count)), task, context};
    if (job.threads < 2 || !pool->run(job)) job.work(false);
    if (job.error) std::rethrow_exception(job.error);
}

void* scratch(Index bytes) {
    if (bytes > capacity) {
        buffer.reset(new char[bytes + 64]);
        capacity = bytes;
    }
    return buffer.get() + -reinterpret_cast<std::uintptr_t>(buffer.get()) % 64;
}

}  // namespace minilow
