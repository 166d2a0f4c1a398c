// A recorded list of kernel calls, which runs with no Python between them. module.cpp alone includes this.
// Its arguments are NumPy's arrays, which it keeps alive, and every kernel checks them as in any other call.
#pragma once
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cmath>
#include <map>
#include <memory>
#include <vector>

#include "threads.h"

namespace minilow {

// An array that each run replaces by its own, such as the input. The views that were recorded within it move along.
struct End {
    std::uintptr_t recorded, size, now;
};
using Ends = std::vector<End>;

// Where an address that was recorded lies now.
__attribute__((noinline)) inline void* address_now(const void* data, const Ends& ends) {
    const auto address = reinterpret_cast<std::uintptr_t>(data);
    std::uintptr_t now = address;
    for (const End& end : ends)
        if (address - end.recorded < end.size) now = address - end.recorded + end.now;
    return reinterpret_cast<void*>(now);
}

// A recorded argument, as this run's kernel gets it.
template <class T, int N>
View<T, N> followed(View<T, N> view, const Ends& ends) {
    view.data = static_cast<T*>(address_now(view.data, ends));
    return view;
}

template <class T, int N>
Maybe<T, N> followed(Maybe<T, N> view, const Ends& ends) {
    view.data = static_cast<T*>(address_now(view.data, ends));
    return view;
}

template <class Number>
Number followed(Number number, const Ends&) { return number; }

// A kernel with its arguments.
struct Call {
    virtual void run(const Ends& ends) const = 0;
    virtual ~Call() = default;
};

class Plan {
public:
    using Recorder = std::unique_ptr<Call> (*)(PyObject* const* arguments, std::size_t count);
    static inline std::map<std::string, Recorder> recorders;  // by the kernel's name

    // The first `inputs` of the ends are only read.
    Plan(pybind11::list arrays, std::size_t inputs) : inputs(inputs) {
        for (const auto array : arrays) ends.push_back(extent(array, false)), kept.append(array);
    }

    Plan(const Plan&) = delete;  // or pybind11 would try to copy the calls

    // A group runs after those before it. Each task list, of (kernel's name, arguments), goes to one thread.
    // If a kernel `may_split`, it hands out tasks of its own.
    void add(pybind11::list task_lists, bool may_split) {
        Group group{{}, may_split};
        for (const auto tasks : task_lists) {
            group.task_lists.emplace_back();
            for (const auto call : tasks) {
                const auto [name, arguments] = call.cast<std::pair<std::string, pybind11::tuple>>();
                require(recorders.count(name), "there is no kernel of that name");
                PyObject* const* items = PySequence_Fast_ITEMS(arguments.ptr());
                group.task_lists.back().push_back(recorders[name](items, arguments.size()));
                kept.append(arguments);
            }
        }
        groups.push_back(std::move(group));
    }

    void run(pybind11::list arrays) const {
        Ends moved = ends;
        require(arrays.size() == ends.size(), "there must be an array for each of the plan's ends");
        for (std::size_t i = 0; i < ends.size(); i++) {
            const End given = extent(arrays[i], i >= inputs);
            require(given.size == ends[i].size, "an array must be as large as the end that it replaces");
            moved[i].now = given.now;
        }
        const pybind11::gil_scoped_release release;
        for (const Group& group : groups) {
            const auto run_tasks = [&](Index i) {
                const Unsplit guard(!group.may_split);
                for (const auto& call : group.task_lists[i]) call->run(moved);
            };
            if (group.task_lists.size() == 1) run_tasks(0);
            else parallel(group.task_lists.size(), INFINITY, run_tasks);
        }
    }

private:
    struct Group {
        std::vector<std::vector<std::unique_ptr<Call>>> task_lists;
        bool may_split;
    };
    std::vector<Group> groups;
    Ends ends;
    std::size_t inputs;
    pybind11::list kept;

    // The memory from an array's first element to the end of its last.
    static End extent(pybind11::handle source, bool written) {
        require(pybind11::isinstance<pybind11::array>(source), "an end must be a NumPy array");
        const auto array = pybind11::reinterpret_borrow<pybind11::array>(source);
        std::uintptr_t size = array.size() ? array.itemsize() : 0, start = reinterpret_cast<std::uintptr_t>(array.data());
        for (int axis = 0; size && axis < array.ndim(); axis++) {
            require(array.shape(axis) == 1 || array.strides(axis) > 0, "an end must have positive strides");
            size += (array.shape(axis) - 1) * array.strides(axis);
        }
        require(start % array.itemsize() == 0 && (!written || array.writeable()), "an end must be aligned, and a result writable");
        return {start, size, start};
    }
};

}  // namespace minilow
