// A recorded list of kernel calls, which runs with no Python between them. module.cpp alone includes this.
// Its arguments are NumPy's arrays, which it keeps alive, and every kernel checks them as in any other call.
#pragma once
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cmath>
#include <functional>
#include <map>
#include <vector>

#include "threads.h"

namespace minilow {

// An array that each run replaces by its own, such as the input. The views that were recorded within it move along.
struct End {
    std::uintptr_t recorded, size, now;
};
using Ends = std::vector<End>;

template <class T, int N>
void follow(View<T, N>& view, const Ends& ends) {
    const auto address = reinterpret_cast<std::uintptr_t>(view.data);
    for (const End& end : ends)
        if (address - end.recorded < end.size) view.data = reinterpret_cast<T*>(address - end.recorded + end.now);
}

template <class T, int N>
void follow(Maybe<T, N>& view, const Ends& ends) { follow(static_cast<View<T, N>&>(view), ends); }

template <class Number>
void follow(Number&, const Ends&) {}

class Plan {
public:
    using Call = std::function<void(const Ends&)>;
    // For each kernel, by name, what makes a call of a tuple of arguments.
    static inline std::map<std::string, std::function<Call(pybind11::tuple)>> recorders;

    // The first `inputs` of the ends are only read.
    Plan(pybind11::list arrays, std::size_t inputs) : inputs(inputs) {
        for (const auto array : arrays) ends.push_back(extent(array, false)), kept.append(array);
    }

    // A group runs after those before it. Its lanes, lists of (kernel's name, arguments), are tasks for the threads.
    // If a kernel `may_split`, it hands out tasks of its own.
    void add(pybind11::list lanes, bool may_split) {
        Group group{{}, may_split};
        for (const auto lane : lanes) {
            group.lanes.emplace_back();
            for (const auto call : lane) {
                const auto [name, arguments] = call.cast<std::pair<std::string, pybind11::tuple>>();
                require(recorders.count(name), "there is no kernel of that name");
                group.lanes.back().push_back(recorders[name](arguments));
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
            const auto run_lane = [&](Index i) {
                const Unsplit guard(!group.may_split);
                for (const Call& call : group.lanes[i]) call(moved);
            };
            if (group.lanes.size() == 1) run_lane(0);
            else parallel(group.lanes.size(), INFINITY, run_lane);
        }
    }

private:
    struct Group {
        std::vector<std::vector<Call>> lanes;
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
