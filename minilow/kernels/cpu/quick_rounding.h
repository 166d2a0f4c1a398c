// A shortcut for the commonest epilogue, which shifts and scales each channel and then rounds it to bytes.
//
// One multiply-add estimates the result in fixed point. It differs from what the stages give by at most `margin`, so
// both round alike unless the estimate is that close to a tie. Those few vectors go through the stages themselves.

class QuickRounding {
public:
    explicit QuickRounding(const Epilogue& epilogue) : epilogue(epilogue) {
        if (!has_plain_stages()) return;
        // Not scratch memory, since other threads read it after this one's tasks have ended.
        memory.reset(new float[2 * period + LINE]);
        slopes = memory.get() + -std::uintptr_t(memory.get()) / sizeof(float) % LINE;
        float* const offsets = slopes + period;
        Floats reach = {};
        Ints tame = ~Ints{};
        for (Index c = 0; c < C; c += LANES) {
            Floats slope = splat(1), offset = {}, shifts = {};  // the last is the sum of the shifts' magnitudes
            Ints has_grown = {};
            for (Index s = 0; s + 1 < S; s++) {
                const Floats term = load(epilogue.terms.at(s, c)), size = Floats(Ints(term) & 0x7FFFFFFF);
                const int stage = epilogue.stages.data[s];
                if (stage == ADD) offset += term, shifts += size;
                if (stage == MULTIPLY) slope *= term, offset *= term, shifts *= size;
                if (stage == DIVIDE) slope /= term, offset /= term, shifts /= size;
                if (stage == NEAREST) {  // away from a tie, it changes nothing if a whole number is then added
                    const Floats zero = load(epilogue.terms.at(s + 1, c));
                    tame &= (term == SHIFTER) & ((zero + SHIFTER) - SHIFTER == zero);
                    continue;
                }
                const Ints small = stage == ADD ? ~Ints{} : stage == MULTIPLY ? (size == 0) & ~has_grown : Ints{};
                tame &= (size <= TAME) & ((size >= 1 / TAME) | small);
                has_grown |= (slope > 1) | (slope < -1);
            }
            reach = shifts > reach ? shifts : reach;
            store(slopes + c, slope * ONE);
            store(offsets + c, offset * ONE);
        }
        float most = 0;
        for (int i = 0; i < LANES; i++) most = std::max(most, reach[i]);
        if (!(most < 4096) || lane_bits(~tame)) return;
        // Each stage rounds a value of at most 257 + most, in units of the result, and so does each step above. The
        // slope's error also acts on that much. The estimate itself takes two or three more roundings, and is cut to
        // a whole number.
        margin = 2 + int((3 * (S - 1) * most + 2 * (S - 1) * 257 + 3 * (257 + most)) * 0x1.01p-24f * ONE);
        for (Index c = 0; c < C; c += LANES) store(offsets + c, load(offsets + c) + (ONE / 2 + margin));
        for (Index c = C; c < period; c += LANES) {
            store(slopes + c, load(slopes + c - C));
            store(offsets + c, load(offsets + c - C));
        }
    }

    bool applies() const { return margin > 0; }

    // What Epilogue::rows does.
    template <bool SIGNED>
    __attribute__((noinline)) bool rows(Index top, Index end) const {
        typedef std::conditional_t<SIGNED, std::int8_t, std::uint8_t> Code;
        typedef Code Codes __attribute__((vector_size(4 * LANES)));
        const Codes low = Codes{} + Code(epilogue.low), high = Codes{} + Code(epilogue.high);
        const Estimator estimator = {epilogue.x.data, slopes, slopes + period, 2 * margin + 1};
        std::uint8_t* const codes = epilogue.codes.data;
        const Index stop = end * C, length = period;
        Floats seen = {};
        Index at = top * C;
        for (Index c = 0; at + GROUP <= stop;) {
            // A bit notes each doubtful group, since a branch on each would often be mispredicted.
            std::uint64_t doubtful = 0;
            Index terms[64];
            const Index first = at, count = std::min<Index>(64, (stop - at) / GROUP);
            for (Index i = 0; i < count; i++, at += GROUP) {
                Ints levels[4];
                Halves least = ~Halves{};  // of the fractions, which are the low halves
                UNROLL for (int j = 0; j < 4; j++) {
                    const Ints estimate = estimator.at(at + j * LANES, c + j * LANES);
                    least = Halves(estimate) < least ? Halves(estimate) : least;
                    levels[j] = estimate >> 16;
                }
                Codes bytes = Codes(saturated_bytes(levels, SIGNED));
                bytes = bytes < low ? low : bytes;
                store(codes + at, bytes > high ? high : bytes);
                doubtful |= std::uint64_t(estimator.is_near_tie(Ints(least))) << i;
                terms[i] = c;
                c = c + GROUP == length ? 0 : c + GROUP;
            }
            for (; doubtful; doubtful &= doubtful - 1) {
                const Index i = __builtin_ctzll(doubtful);
                seen += settle(estimator, first + i * GROUP, terms[i]);
            }
        }
        for (; at < stop; at += LANES) seen += by_stages(at);
        return lane_bits(seen != seen);
    }

private:
    static constexpr Index GROUP = 4 * LANES;
    static constexpr float ONE = 65536;  // in fixed point
    // With at most four factors from 1 / TAME to TAME, no underflow matters, and where a stage overflows the estimate
    // is out of range. A factor of 0 is safe until values have grown, since infinity times 0 is NaN.
    static constexpr float TAME = 0x1p24f;
    const Epilogue& epilogue;
    const Index C = epilogue.x.shape[1], S = epilogue.stages.shape[0], period = std::lcm(C, GROUP);
    static constexpr Index LINE = 16;  // floats in a cache line
    std::unique_ptr<float[]> memory;
    float* slopes = nullptr;  // and then the offsets, each repeated to a whole number of groups
    int margin = 0;

    struct Estimator {
        const float *x, *slopes, *offsets;
        int doubt;

        // NaN, and all that is out of range, gives a fraction of 0.
        ALWAYS_INLINE Ints at(Index element, Index term) const {
            return truncated(plus_product(load(offsets + term), load(x + element), load(slopes + term)));
        }
        ALWAYS_INLINE bool is_near_tie(Ints estimate) const { return lane_bits((estimate & 0xFFFF) < doubt); }
    };

    // Shifts and factors, perhaps with a rounding before the zero point, and enough rows to repay the estimates' terms.
    bool has_plain_stages() const {
        const std::int32_t* const stages = epilogue.stages.data;
        if (S < 2 || stages[S - 1] != TO_CODES || C == 0 || C % LANES || epilogue.x.shape[0] < 16) return false;
        const auto shifts = std::count(stages, stages + S, ADD);
        const auto factors = std::count(stages, stages + S, MULTIPLY) + std::count(stages, stages + S, DIVIDE);
        const bool rounds_first = S >= 3 && stages[S - 3] == NEAREST && stages[S - 2] == ADD;
        return shifts + factors + rounds_first == S - 1 && factors <= 4;
    }

    // Take a group's doubtful vectors through the stages. Returns the sum of what they rounded.
    ALWAYS_INLINE Floats settle(const Estimator& estimator, Index at, Index term) const {
        unsigned doubtful = 0;
        UNROLL for (int j = 0; j < 4; j++) {
            const Ints estimate = estimator.at(at + j * LANES, term + j * LANES);
            doubtful |= estimator.is_near_tie(estimate) << j;
        }
        Floats seen = {};
        for (; doubtful; doubtful &= doubtful - 1) seen += by_stages(at + __builtin_ctz(doubtful) * LANES);
        return seen;
    }

    __attribute__((noinline)) Floats by_stages(Index at) const { return epilogue.columns<1, 1>(at / C, at % C, LANES); }
};
