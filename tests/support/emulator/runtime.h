// What the scheduler (runtime.cpp) offers to a compiled .cu file (cuda.h).
struct dim3 {
    unsigned x, y, z;
};

struct Launch {
    void (*kernel)(void**);
    void** arguments;
    char* shared;
    long shared_bytes;
    dim3 grid, block;
    int descending, junk;
};

struct Deposit {  // what one lane brings to a warp operation
    unsigned words[6];
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

[[noreturn]] void fail(const char* what);
void barrier(int line);
int lane_number();
const Deposit* exchange(const Deposit& mine, unsigned mask, int line);  // returns those of all 32 lanes
void start_copy(void* to, const void* from, int size, int filled);
void commit_copies();
void await_copies(int groups_left);
