// The blocks into which a product of integers cuts its K terms, and where each lies in a strip of code_layout.h.
#pragma once
#include <vector>

#include "view.h"

namespace minilow {

using Edges = Maybe<const Index, 1>;

class CodeBlocks {
public:
    static constexpr Index LONGEST = 4096, PIECE = 1024, WHOLE = 9 * 512;
    Index count, lines;  // a strip has a line for each block's sums, and one for each quad

    // Without edges, a short K is one block, and a long one is cut evenly.
    CodeBlocks(Index K, const Edges& given) : K(K), size(K <= WHOLE ? WHOLE : PIECE), edges(given.data) {
        count = std::max<Index>(1, ceil_div(K, size));
        if (given) {
            expect("edges", given, given.shape);
            count = given.shape[0] - 1;
            require(count >= 0 && edges[0] == 0 && edges[count] == K, "edges must run from 0 to the number of terms");
            starts.assign(1, 0);
            for (Index j = 0; j < count; j++) {
                require(edges[j] < edges[j + 1] && edges[j + 1] - edges[j] <= LONGEST, "edges must rise by 1 to 4096");
                starts.push_back(starts[j] + ceil_div(edges[j + 1] - edges[j], 4));
            }
        }
        lines = line(count);
    }

    Index edge(Index j) const { return edges ? edges[j] : std::min(K, j * size); }
    Index quad(Index j) const { return edges ? starts[j] : ceil_div(edge(j), 4); }
    Index quads(Index j) const { return quad(j + 1) - quad(j); }
    Index line(Index j) const { return quad(j) + j; }

    // Short blocks are taken several at a time, as a piece of at most piece_quads().
    Index end_of_piece(Index first) const {
        Index end = first + 1;
        while (end < count && quad(end + 1) - quad(first) <= PIECE / 4) end++;
        return end;
    }
    Index piece_blocks() const { return std::min(count, PIECE / 4); }
    const Index* first_quads() const { return starts.data(); }  // of each block, if there are edges
    Index piece_quads() const { return std::min(quad(count), (edges ? LONGEST : size) / 4); }

private:
    Index K, size;
    const Index* edges;
    std::vector<Index> starts;
};

}  // namespace minilow
