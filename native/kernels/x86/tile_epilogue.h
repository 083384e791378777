// What follows a GEMM on tiles: biases, the activation, the gate and the residual, and writing the result.
#pragma once

#include "kernels/functions.h"
#include "kernels/gemm.h"
#include "kernels/panel.h"
#include "kernels/x86/token_tiles.h"

namespace adjudge::ISA {

// The sums of a panel of weights for one tile of tokens.
struct TileSums {
  Vec rows[2 * kTileRows];
};

// Finishes the blocks of one panel in pieces, so that the work can be spread between the next block's tile
// instructions. With a gate, the panel's second half is the gate's rows for the columns of the first.
class Epilogue {
 public:
  static constexpr int kTilePieces = 4, kBlockPieces = 2 * kTilePieces;

  Epilogue(const Gemm& gemm, int panel, int first_tile, int end_tile)
      : gemm_(&gemm),
        column_(panel * panel_columns(gemm)),
        piece_columns_(panel_columns(gemm) / kTilePieces),
        columns_(min(panel_columns(gemm), gemm.out.width - column_)),
        first_tile_(first_tile),
        end_tile_(end_tile) {}

  static int panel_columns(const Gemm& gemm) { return gemm.gate.data ? kTileRows : 2 * kTileRows; }

  // Takes on the block whose first tile of tokens is `tile`. The block before must be finished.
  void start(TileSums* block, int tile) {
    block_ = block;
    tile_ = tile;
    pieces_ = min(2, end_tile_ - tile) * kTilePieces;
    done_ = 0;
  }

  INLINE void advance() {
    if (done_ < pieces_) run(done_++);
  }

  void finish() {
    while (done_ < pieces_) run(done_++);
  }

 private:
  static constexpr int kGroup = 4;  // columns whose chains of instructions overlap

  // A piece is a few columns of one tile of tokens.
  [[gnu::noinline]] void run(unsigned piece) {
    const Gemm& gemm = *gemm_;
    const Matrix &out = gemm.out, &residual = gemm.residual;
    const int tile = tile_ + piece / kTilePieces, token = tile * kLanes, first = piece % kTilePieces * piece_columns_;
    Vec* const sums = block_[piece / kTilePieces].rows;
    fetch_later(tile, first);
    const Vec* addends = nullptr;  // rows that are added to rows wait for the transposition
    if (residual.layout == Layout::vectors) {
      addends = vectors_of(residual, tile) + column_;
    } else if (residual.data && out.layout != Layout::rows) {
      addends = transposed_;
      float* const target = reinterpret_cast<float*>(transposed_);
      if (!first)
        pack_vector(residual.row(token) + column_, residual.stride, out.rows - token, columns_, target, kLanes);
    }
    const int parts = parts_of(out.layout);
    Vec* const target = out.layout == Layout::vectors ? vectors_of(out, tile) + column_ : sums;
    for (int start = first; start < min(columns_, first + piece_columns_); start += kGroup) {
      Vec values[kGroup];
      activated(sums, start, values);
      if (addends) {
        UNROLL for (int i = 0; i < kGroup; ++i) values[i] += addends[min(start + i, columns_ - 1)];
      }
      if (parts) {
        const unsigned feature = column_ + start;
        TileData* const tiles = TokenTiles::of(out).at(tile, feature / kTileDepth);
        UNROLL for (int i = 0; i < kGroup; i += 2)
            write_pairs(values[i], values[i + 1], parts, tiles, (feature % kTileDepth + i) / 2);
      } else {
        UNROLL for (int i = 0; i < kGroup; ++i) target[start + i] = values[i];
      }
    }
    if (out.layout == Layout::rows && piece % kTilePieces == kTilePieces - 1) write_rows(sums, token);
  }

  // Asks for the lines of the same piece of the next block, which after the last is the next panel's first.
  INLINE void fetch_later(int tile, int first) const {
    const bool within = tile + 2 < end_tile_;
    const int column = column_ + first + (within ? 0 : kTilePieces * piece_columns_);
    tile = within ? tile + 2 : first_tile_ + (tile - first_tile_) % 2;
    const auto fetch = [&](const Matrix& matrix) __attribute__((always_inline)) {
      if (const int parts = parts_of(matrix.layout)) {
        const Bits* const rows = TokenTiles::of(matrix).at(tile, column / kTileDepth)->rows + column % kTileDepth / 2;
        for (int part = 0; part < parts; ++part) {
          for (int i = 0; i < piece_columns_ / 2; ++i) prefetch(rows + part * kTileRows + i);
        }
      } else if (matrix.layout == Layout::vectors) {
        for (int i = 0; i < piece_columns_; ++i) prefetch(vectors_of(matrix, tile) + column + i);
      } else if (matrix.data) {
        const float* const rows = matrix.row(tile * kLanes + first / piece_columns_ * kGroup) + column - first;
        for (int i = 0; i < piece_columns_; ++i) prefetch(rows + i % kGroup * matrix.stride + i / kGroup * kLanes);
      }
    };
    fetch(gemm_->out);
    fetch(gemm_->residual);
  }

  INLINE void activated(const Vec* sums, int start, Vec (&values)[kGroup]) const {
    const Gemm& gemm = *gemm_;
    const auto read = [&](const Vec* source, const float* bias, Vec(&target)[kGroup]) __attribute__((always_inline)) {
      UNROLL for (int i = 0; i < kGroup; ++i) target[i] = source[start + i];
      if (!bias) return;
      UNROLL for (int i = 0; i < kGroup; ++i) target[i] += bias[column_ + min(start + i, columns_ - 1)];
    };
    read(sums, gemm.bias, values);
    if (gemm.function == Function::gelu) {
      UNROLL for (Vec& value : values) value = activate(Function::gelu, value);
    } else if (gemm.function != Function::none) {
      UNROLL for (Vec& value : values) value = activate(gemm.function, value);
    }
    if (!gemm.gate.data) return;
    Vec gates[kGroup];
    read(sums + kTileRows, gemm.gate_bias, gates);
    UNROLL for (int i = 0; i < kGroup; ++i) values[i] *= gates[i];
  }

  [[gnu::noinline]] void write_rows(const Vec* values, int token) const {
    const Matrix &out = gemm_->out, &residual = gemm_->residual;
    const bool added = residual.data && residual.layout == Layout::rows;
    unpack_vector([&](int column) { return values[column]; }, out.rows - token, columns_, out.row(token) + column_,
                  out.stride, added ? residual.row(token) + column_ : nullptr, residual.stride);
  }

  const Gemm* const gemm_;
  const int column_, piece_columns_, columns_, first_tile_, end_tile_;
  TileSums* block_ = nullptr;
  int tile_ = 0, pieces_ = 0, done_ = 0;
  Vec transposed_[2 * kTileRows];  // a tile of the residual
};

}  // namespace adjudge::ISA
