// Runs one family's kernels without Python, so that they can be emulated or sanitised. replay.py is the other end.
//
//   driver                    prints the families that this CPU can run
//   driver FAMILY THREADS     answers calls on its standard input until that ends
//
// A call is the kernel's name on a line, its arguments and a full stop. An argument is a letter and 8-byte numbers:
// `i` an integer, `f` a double, `-` None, or `a` an array's item size, rank, shape, strides, the place of its first
// element, and the length and bytes of its memory. A tuple is its fields. The answer is a line with the error, if
// any, and otherwise the memory of every array.
#include <iostream>
#include <memory>
#include <thread>
#include <tuple>

#include "family.h"

using namespace minilow;

namespace {

template <class T = Index>
T read() {
    T value;
    require(bool(std::cin.read(reinterpret_cast<char*>(&value), sizeof value)), "the call ended early");
    return value;
}

// Each array has an allocation of exactly its own size, so that AddressSanitizer sees any overrun.
struct Memory {
    std::unique_ptr<char[]> bytes;
    Index size;
};
std::vector<Memory> memories;

template <class T>
void decode(T& number) {
    const char kind = read<char>();
    require(kind == 'i' || (kind == 'f' && std::is_floating_point_v<T>), "a number has the wrong type");
    number = kind == 'f' ? T(read<double>()) : T(read());
}

template <class T, int N>
void decode(View<T, N>& view) {
    constexpr Index item_size = sizeof(T);
    require(read<char>() == 'a' && read() == item_size && read() == N, "an array has the wrong type or rank");
    for (Index& n : view.shape) n = read();
    for (Index& step : view.stride) step = read() / item_size;
    const Index first = read(), size = read();
    memories.push_back({std::make_unique<char[]>(size), size});
    std::cin.read(memories.back().bytes.get(), size);
    view.data = reinterpret_cast<T*>(memories.back().bytes.get() + first);
}

template <class T, int N>
void decode(Maybe<T, N>& view) {
    view.given = std::cin.peek() != '-';
    view.given ? decode(static_cast<View<T, N>&>(view)) : void(std::cin.get());
}

template <class... T>
void decode(std::tuple<T...>& fields) {
    std::apply([](auto&... each) { (decode(each), ...); }, fields);
}

template <class... Args>
void answer(void (*kernel)(Args...)) {
    std::tuple<Args...> arguments;
    decode(arguments);
    require(read<char>() == '.', "there are too many arguments");
    std::string error;
    // A new thread has no scratch memory left from a larger call, which would hide an overrun.
    std::thread([&] {
        try {
            std::apply(kernel, arguments);
        } catch (const std::invalid_argument& refusal) {
            error = refusal.what();
        }
    }).join();
    std::cout << error << '\n';
    for (const Memory& memory : memories)
        if (error.empty()) std::cout.write(memory.bytes.get(), memory.size);
    memories.clear();
}

void serve(const Family& family) {
    for (std::string name; std::getline(std::cin, name); std::cout.flush()) {
        if (name == "panel") std::cout << family.panel_rows << ' ' << family.panel_words(read()) << '\n';
#define X(kernel, ...) else if (name == #kernel) answer(family.kernel);
        MINILOW_KERNELS(X)
#undef X
        else throw std::invalid_argument("there is no kernel " + name);
    }
}

}  // namespace

int main(int count, char** words) {
    std::ios::sync_with_stdio(false);
    for (const Family& family : available_families()) {
        if (count != 3) {
            std::cout << family.name << '\n';
        } else if (std::string(words[1]) == family.name) {
            set_num_threads(std::stoi(words[2]));
            serve(family);
            return 0;
        }
    }
    return count == 3;
}
