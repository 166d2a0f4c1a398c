// The kernels that use the family's bit counter (count_by_*.h), and so gain from a popcount in every lane.

#include "convolve_bits.h"
#include "dot_bits.h"

// For a family that takes all its other kernels from `family`, and so need not compile them.
inline Family with_own_bit_products(Family family) {
    family.name = NAME;
    family.panel_rows = Counter::COLUMNS;
    family.panel_words = panel_words;
    family.arrange_into = arrange_into;
    family.dot_bits = dot_bits;
    family.convolve_bits = convolve_bits;
    return family;
}
