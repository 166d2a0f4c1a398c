// The Python bindings. They check dtypes and ranks and release the GIL; kernels check shapes and strides.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <atomic>

#include "family.h"
#include "plan.h"
#include "pool.h"

namespace py = pybind11;
using namespace minilow;

namespace {

[[noreturn]] void refuse_dtype(py::handle source, py::handle dtype) {
    const py::object found = py::getattr(source, "dtype", py::type::of(source));
    throw py::type_error(py::str("the kernel expected a NumPy array of {}, got {}").format(dtype, found));
}

[[noreturn]] void refuse_rank(const py::array& array, int rank) {
    throw py::value_error("the kernel expected an array of " + std::to_string(rank) + " dimensions, got " +
                          std::to_string(array.ndim()));
}

[[noreturn]] void refuse_value(py::handle source) {
    throw py::type_error("the kernel expected another kind of number or tuple, got " + std::string(py::repr(source)));
}

void expect_count(std::size_t given, std::size_t expected) {
    if (given != expected)
        throw py::type_error("the kernel expected " + std::to_string(expected) + " arguments, got " + std::to_string(given));
}

// Check that `source` is an array of this type and rank, and return its data, its shape and its strides in elements.
template <class Element>
__attribute__((noinline)) Element* view_array(py::handle source, int rank, bool written, Index* shape, Index* stride) {
    // Comparing addresses first is several times as fast, which counts at batch 1.
    static const py::handle dtype = py::dtype::of<Element>().release();
    const bool usual = py::isinstance<py::array>(source) && py::reinterpret_borrow<py::array>(source).dtype().is(dtype);
    if (!usual && !py::isinstance<py::array_t<Element, 0>>(source)) refuse_dtype(source, dtype);
    const auto array = py::reinterpret_borrow<py::array>(source);
    if (array.ndim() != rank) refuse_rank(array, rank);
    require(!written || array.writeable(), "the kernel expected a writable array, got a read-only one");
    auto address_bits = reinterpret_cast<std::uintptr_t>(array.data());
    for (int axis = 0; axis < rank; axis++) {
        shape[axis] = array.shape()[axis];
        stride[axis] = array.strides()[axis] / Index(sizeof(Element));
        if (shape[axis] > 1) address_bits |= std::uintptr_t(array.strides()[axis]);
    }
    require(address_bits % sizeof(Element) == 0, "the kernel expected an aligned array, got an unaligned one");
    return static_cast<Element*>(const_cast<void*>(array.data()));
}

// `convert` reads one argument of a kernel. pybind11 would compile converters into every kernel's binding, which
// takes as long as a whole family of kernels.
template <class T, int N>
void convert(py::handle source, View<T, N>& view) {
    view.data = view_array<std::remove_const_t<T>>(source, N, !std::is_const_v<T>, view.shape, view.stride);
}

template <class T, int N>
void convert(py::handle source, Maybe<T, N>& view) {
    view.given = !source.is_none();
    if (view.given) convert(source, static_cast<View<T, N>&>(view));
}

// A number, or a tuple of them.
template <class T>
__attribute__((noinline)) void convert(py::handle source, T& value) {
    py::detail::make_caster<T> caster;
    if (!caster.load(source, true)) refuse_value(source);
    value = py::detail::cast_op<T>(std::move(caster));
}

template <class T>
T converted(py::handle source) {
    T value;
    convert(source, value);
    return value;
}

const std::vector<Family>& families() {
    static const auto* const all = new std::vector(available_families());  // never freed, as a thread may outlast Python
    return *all;
}

std::atomic<const Family*> current{nullptr};

// The argument at place I. A std::tuple of all the arguments would take far longer to compile.
template <std::size_t I, class T>
struct Argument {
    T value;
};

template <class Places, class... Args>
struct KernelCall;

template <std::size_t... I, class... Args>
struct KernelCall<std::index_sequence<I...>, Args...> final : Call, Argument<I, Args>... {
    void (*kernel)(Args...);

    KernelCall(void (*kernel)(Args...), PyObject* const* given) : kernel(kernel) {
        (convert(given[I], Argument<I, Args>::value), ...);
    }

    void run(const Ends& ends) const override { kernel(followed(Argument<I, Args>::value, ends)...); }
};

template <class... Args>
std::unique_ptr<Call> record(void (*kernel)(Args...), PyObject* const* given, std::size_t count) {
    expect_count(count, sizeof...(Args));
    Call* call = new KernelCall<std::index_sequence_for<Args...>, Args...>(kernel, given);
    return std::unique_ptr<Call>(call);
}

// What Python calls for every kernel. `self` is a capsule that holds the kernel's recorder.
PyObject* call_now(PyObject* self, PyObject* const* given, Py_ssize_t count) {
    try {
        const auto recorder = reinterpret_cast<Plan::Recorder>(PyCapsule_GetPointer(self, nullptr));
        const std::unique_ptr<Call> call = recorder(given, count);
        const py::gil_scoped_release release;
        call->run({});
    } catch (const std::exception&) {
        py::detail::translate_exception(std::current_exception());
        return nullptr;
    }
    Py_RETURN_NONE;
}

// Make a kernel known to Python and to plans.
__attribute__((noinline)) void bind(py::module_& module, const char* name, Plan::Recorder recorder) {
    Plan::recorders[name] = recorder;
    const auto entry = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call_now));
    auto* const method = new PyMethodDef{name, entry, METH_FASTCALL, nullptr};  // Python needs it for good
    const py::capsule self(reinterpret_cast<void*>(recorder));
    const auto function = py::reinterpret_steal<py::object>(PyCFunction_New(method, self.ptr()));
    if (!function) throw py::error_already_set();
    module.attr(name) = function;
}

// Return a new array of words that starts on a cache line, which fill(view) has written without the GIL.
template <class Fill>
py::array filled(Index stack, Index panels, Index size, const Fill& fill) {
    py::array_t<Word> memory(stack * panels * size + 16);
    Word* start = memory.mutable_data() + -reinterpret_cast<std::uintptr_t>(memory.data()) % 64 / 4;
    py::array out = py::array_t<Word>({stack, panels, size}, start, memory);
    const auto view = converted<WordsOut<3>>(out);
    {
        py::gil_scoped_release release;
        fill(view);
    }
    return out;
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    current = &families().front();
#define X(kernel, ...)                                                    \
    bind(module, #kernel, [](PyObject* const* given, std::size_t count) { \
        return record(current.load()->kernel, given, count);              \
    });
    MINILOW_KERNELS(X)
#undef X
    module.def("arrange", [](py::handle given) {
        const auto words = converted<WordsIn<3>>(given);
        const Family* family = current;
        const Index panels = ceil_div(words.shape[1], family->panel_rows);
        return filled(words.shape[0], panels, family->panel_words(words.shape[2]),
                      [&](WordsOut<3> out) { family->arrange_into(words, out); });
    });
    module.def("arrange_codes", [](py::handle given_codes, SpanFields span, py::handle given_edges) {
        const auto codes = converted<CodesIn<3>>(given_codes);
        const auto edges = converted<Edges>(given_edges);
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
    module.def("take_from_pool", &pool::take);
    module.def("release_pool", &pool::release);
    module.def("set_num_threads", &set_num_threads);
    py::class_<Plan>(module, "Plan").def(py::init<py::list, std::size_t>()).def("add", &Plan::add).def("run", &Plan::run);
}
