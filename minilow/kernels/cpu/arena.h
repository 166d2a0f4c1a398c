// An allocator for NumPy (NEP 49) that places large arrays in one region, whose pages outlive them.
// kernels/memory.py says why. module.cpp alone includes this.
#pragma once
#include <pybind11/pybind11.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "view.h"

namespace minilow {

class Arena {
  public:
    static constexpr Index SIZE = 512 << 20, SMALLEST = 128 << 10, HUGE_PAGE = 2 << 20;

    // Only addresses are reserved: a page takes memory from its first use. Without them, nothing is taken.
    Arena() {
        void* region = mmap(nullptr, SIZE + HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (region == MAP_FAILED) return;
        start = static_cast<char*>(region) + -std::uintptr_t(region) % HUGE_PAGE;
#ifdef MADV_HUGEPAGE
        madvise(start, SIZE, MADV_HUGEPAGE);
#endif
    }

    // The lowest gap that fits, which keeps the pages in use few; or null.
    void* take(std::size_t bytes) {
        if (bytes < SMALLEST || !start) return nullptr;
        if (bytes < SIZE) {
            const std::lock_guard guard(lock);
            const Index size = round_up(bytes, 64);
            Index at = 0;
            for (const auto& [begin, end] : blocks) {
                if (begin - at >= size) return blocks[at] = at + size, reach = std::max(reach, round_up(at + size, HUGE_PAGE)), start + at;
                at = end;
            }
        }
        release();  // so that idle pages do not add to the peak of a job that has outgrown the region
        return nullptr;
    }

    bool holds(const void* p) const { return start && std::uintptr_t(p) - std::uintptr_t(start) < SIZE; }

    std::size_t size_of(void* p) {
        const std::lock_guard guard(lock);
        const Index at = static_cast<char*>(p) - start;
        return blocks[at] - at;
    }

    void give_back(void* p) {
        const std::lock_guard guard(lock);
        blocks.erase(static_cast<char*>(p) - start);
    }

    // Return to the system the pages that no array touches.
    void release() {
        const std::lock_guard guard(lock);
        const Index page = sysconf(_SC_PAGESIZE);
        Index at = 0;
        for (const auto& [begin, end] : blocks) {
            const Index from = round_up(at, page), to = begin / page * page;
            if (from < std::min(to, reach)) madvise(start + from, to - from, MADV_DONTNEED);
            if (begin == SIZE) reach = from;
            at = end;
        }
    }

  private:
    char* start = nullptr;
    Index reach = 0;                                 // no page beyond is resident
    std::map<Index, Index> blocks = {{SIZE, SIZE}};  // where each array begins and ends, and a sentinel
    std::mutex lock;
};

inline Arena& arena() {
    static Arena* const only = new Arena;  // never destroyed, as arrays may be freed last of all
    return *only;
}

// NumPy's PyDataMem_Handler, which is declared here so that building needs no NumPy.
struct Handler {
    char name[127];
    std::uint8_t version;
    void* context;
    void* (*malloc)(void*, std::size_t);
    void* (*calloc)(void*, std::size_t, std::size_t);
    void* (*realloc)(void*, void*, std::size_t);
    void (*free)(void*, void*, std::size_t);
};

// What the arena does not take goes to NumPy's own handler.
inline Handler* usual;
inline Handler recycler = {
    "minilow",
    1,
    nullptr,
    [](void*, std::size_t bytes) {
        void* p = arena().take(bytes);
        return p ? p : usual->malloc(usual->context, bytes);
    },
    [](void*, std::size_t count, std::size_t each) {
        void* p = arena().take(count * each);
        return p ? std::memset(p, 0, count * each) : usual->calloc(usual->context, count, each);
    },
    [](void*, void* p, std::size_t bytes) {
        if (!arena().holds(p)) return usual->realloc(usual->context, p, bytes);
        void* moved = usual->malloc(usual->context, bytes);
        if (moved) std::memcpy(moved, p, std::min(bytes, arena().size_of(p))), arena().give_back(p);
        return moved;
    },
    [](void*, void* p, std::size_t bytes) {
        arena().holds(p) ? arena().give_back(p) : usual->free(usual->context, p, bytes);
    },
};

inline void bind_arena(pybind11::module_& module) {
    namespace py = pybind11;
    // Places 304 to 306 of NumPy's C interface: PyDataMem_SetHandler, _GetHandler and _DefaultHandler.
    void** api = py::capsule(py::module_::import("numpy._core.multiarray").attr("_ARRAY_API")).get_pointer<void*>();
    const auto set = reinterpret_cast<PyObject* (*)(PyObject*)>(api[304]);
    const auto get = reinterpret_cast<PyObject* (*)()>(api[305]);
    const py::handle theirs = *static_cast<PyObject**>(api[306]);
    const py::handle ours = py::capsule(&recycler, "mem_handler").release();
    usual = py::reinterpret_borrow<py::capsule>(theirs).get_pointer<Handler>();

    // Switch this thread's handler, unless a program has set its own. Returns whether it changed.
    module.def("use_arena", [=](bool on) {
        if (!py::reinterpret_steal<py::object>(get()).is(on ? theirs : ours)) return false;
        if (!py::reinterpret_steal<py::object>(set((on ? ours : theirs).ptr()))) throw py::error_already_set();
        return true;
    });
    module.def("release_arena", [] { arena().release(); });
}

}  // namespace minilow
