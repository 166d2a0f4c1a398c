// The pool of device/memory.py. Each array lies in the lowest run of free blocks, which keeps the pages in use few.
// All of this runs under the GIL and calls no Python code, so it needs no lock, and Ctrl-C cannot interrupt it.
#pragma once
#include <pybind11/numpy.h>
#include <sys/mman.h>
#include <unistd.h>

#include <vector>

#include "view.h"

namespace minilow::pool {

namespace py = pybind11;

constexpr Index CAPACITY = 512 << 20, LEAST_BLOCK = 16 << 10;  // bytes
inline const Index BLOCK = std::max<Index>(LEAST_BLOCK, sysconf(_SC_PAGESIZE));
inline char* memory = nullptr;  // until the first array. A page takes memory only from its first use
inline bool used[CAPACITY / LEAST_BLOCK];
inline bool* const end = used + CAPACITY / BLOCK;

// Ask the system for the addresses, and return whether it gave them. A forked child has its own copy.
inline bool reserve() {
    void* const start = mmap(nullptr, CAPACITY, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) return false;
#ifdef MADV_HUGEPAGE
    madvise(start, CAPACITY, MADV_HUGEPAGE);
#endif
    memory = static_cast<char*>(start);
    return true;
}

// The base of an array is a capsule of the start and the end of its run, which is freed with the last view.
inline void free_run(PyObject* capsule) {
    std::fill(static_cast<bool*>(PyCapsule_GetPointer(capsule, nullptr)), static_cast<bool*>(PyCapsule_GetContext(capsule)), false);
}

// Return an array in C order, or None if there is no room.
inline py::object take(const py::tuple& shape, const py::dtype& dtype) {
    std::vector<py::ssize_t> lengths(shape.size());
    double size = dtype.itemsize();
    for (std::size_t axis = 0; axis < lengths.size(); axis++) size *= lengths[axis] = shape[axis].cast<py::ssize_t>();
    if (!(0 < size && size <= CAPACITY) || !(memory || reserve())) return py::none();
    const Index count = ceil_div(Index(size), BLOCK);
    bool* const first = std::search_n(used, end, count, false);
    if (first == end) return py::none();
    const auto run = py::reinterpret_steal<py::object>(PyCapsule_New(first, nullptr, free_run));
    if (!run) throw py::error_already_set();
    PyCapsule_SetContext(run.ptr(), std::fill_n(first, count, true));
    return py::array(dtype, std::move(lengths), memory + (first - used) * BLOCK, run);
}

// Return to the system the pages that no array lies in, and count the blocks that stay.
inline Index release() {
    for (bool *first = used, *last; memory && (first = std::find(first, end, false)) != end; first = last) {
        last = std::find(first, end, true);
        madvise(memory + (first - used) * BLOCK, (last - first) * BLOCK, MADV_DONTNEED);
    }
    return std::count(used, end, true);
}

}  // namespace minilow::pool
