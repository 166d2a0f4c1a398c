// The Python bindings. They check dtypes and ranks and release the GIL; kernels check shapes and strides.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <atomic>

#include "family.h"
#include "plan.h"

namespace py = pybind11;
using namespace minilow;

namespace {

template <class T, int N>
void view_array(py::handle source, View<T, N>& view) {
    using Element = std::remove_const_t<T>;
    // Comparing addresses first is several times as fast, which counts at batch 1.
    static const py::handle dtype = py::dtype::of<Element>().release();
    const bool usual = py::isinstance<py::array>(source) && py::reinterpret_borrow<py::array>(source).dtype().is(dtype);
    if (!usual && !py::isinstance<py::array_t<Element, 0>>(source)) {
        const py::object found = py::getattr(source, "dtype", py::type::of(source));
        throw py::type_error("the kernel expected a NumPy array of " +
                             std::string(py::str(py::dtype::of<Element>())) + ", got " +
                             std::string(py::str(found)));
    }
    const auto array = py::reinterpret_borrow<py::array>(source);
    if (array.ndim() != N)
        throw py::value_error("the kernel expected an array of " + std::to_string(N) + " dimensions, got " +
                              std::to_string(array.ndim()));
    require(std::is_const_v<T> || array.writeable(), "the kernel expected a writable array, got a read-only one");
    auto address_bits = reinterpret_cast<std::uintptr_t>(array.data());
    for (int axis = 0; axis < N; axis++) {
        view.shape[axis] = array.shape()[axis];
        view.stride[axis] = array.strides()[axis] / Index(sizeof(T));
        if (view.shape[axis] > 1) address_bits |= std::uintptr_t(array.strides()[axis]);
    }
    require(address_bits % sizeof(T) == 0, "the kernel expected an aligned array, got an unaligned one");
    view.data = static_cast<T*>(const_cast<void*>(array.data()));
}

const std::vector<Family>& families() {
    static const auto* const all = new std::vector(available_families());  // never freed, as a thread may outlast Python
    return *all;
}

std::atomic<const Family*> current{nullptr};

template <class... Args>
void bind(py::module_& module, const char* name, void (*Family::*kernel)(Args...)) {
    module.def(name, [kernel](Args... args) { (current.load()->*kernel)(args...); },
               py::call_guard<py::gil_scoped_release>());
    Plan::recorders[name] = [kernel](py::tuple arguments) -> Plan::Call {
        return [run = current.load()->*kernel, recorded = arguments.cast<std::tuple<Args...>>()](const Ends& ends) {
            std::apply([&](Args... given) { (follow(given, ends), ...), run(given...); }, recorded);
        };
    };
}

// Return a new array of words that starts on a cache line, which fill(view) has written without the GIL.
template <class Fill>
py::array filled(Index stack, Index panels, Index size, const Fill& fill) {
    py::array_t<Word> memory(stack * panels * size + 16);
    Word* start = memory.mutable_data() + -reinterpret_cast<std::uintptr_t>(memory.data()) % 64 / 4;
    py::array out = py::array_t<Word>({stack, panels, size}, start, memory);
    WordsOut<3> view;
    view_array(out, view);
    {
        py::gil_scoped_release release;
        fill(view);
    }
    return out;
}

}  // namespace

namespace pybind11::detail {

template <class T, int N>
struct type_caster<View<T, N>> {
    using Type = View<T, N>;
    PYBIND11_TYPE_CASTER(Type, const_name("ndarray"));
    bool load(handle source, bool) {
        view_array(source, value);
        return true;
    }
};

template <class T, int N>
struct type_caster<Maybe<T, N>> {
    using Type = Maybe<T, N>;
    PYBIND11_TYPE_CASTER(Type, const_name("ndarray | None"));
    bool load(handle source, bool) {
        value.given = !source.is_none();
        if (value.given) view_array(source, value);
        return true;
    }
};

}  // namespace pybind11::detail

PYBIND11_MODULE(_native, module) {
    current = &families().front();
#define X(kernel, ...) bind(module, #kernel, &Family::kernel);
    MINILOW_KERNELS(X)
#undef X
    module.def("arrange", [](WordsIn<3> words) {
        const Family* family = current;
        const Index panels = ceil_div(words.shape[1], family->panel_rows);
        return filled(words.shape[0], panels, family->panel_words(words.shape[2]),
                      [&](WordsOut<3> out) { family->arrange_into(words, out); });
    });
    module.def("arrange_codes", [](CodesIn<3> codes, SpanFields span, Edges edges) {
        return filled(codes.shape[0], ceil_div(codes.shape[1], 16), 16 * CodeBlocks(codes.shape[2], edges).lines,
                      [&](WordsOut<3> out) { current.load()->arrange_codes_into(codes, span, edges, out); });
    });
    module.def("families", [] {
        py::list names;
        for (const Family& family : families()) names.append(family.name);
        return names;
    });
    module.def("select", [](const std::string& name) {
        for (const Family& family : families())
            if (name == family.name) return current.store(&family);
        throw py::value_error("name must be a kernel family that this CPU can run, got " + name);
    });
    module.def("set_num_threads", &set_num_threads);
    py::class_<Plan>(module, "Plan").def(py::init<py::list, std::size_t>()).def("add", &Plan::add).def("run", &Plan::run);
}
