// Feature alignment adds to each cell a weighted sum of other cells, and so does its backward pass.
// The sums are listed once, as links, and serve all channels.
#pragma once

#include "roi_align/math.h"

namespace mmext::feature_align {

// A row is a cell of an image, counted through the whole batch. Each has a box.
struct Grid {
  int64_t images, channels, height, width;
  bool planar;
  int64_t cells = height * width, rows = images * cells;
};

struct Boxes {
  const double* fields;
  double scale;
  int points;
  int links = 4 * points;  // of a row
};

// Row r has links starts[r] up to starts[r + 1]. A source that is not a row stands for no link.
template <typename A>
struct Links {
  int32_t *starts, *sources;
  A* weights;
};

// Lists the links of one row of the forward pass: the centre of its box, and then the corners.
template <typename A>
MMEXT_INLINE void link_row(const Grid& g, const Boxes& boxes, int64_t row, const Links<A>& links) {
  const double* const box = boxes.fields + 5 * row;
  // MMCV reads the first field as y, and checkpoints were trained that way.
  const double y = box[0] * boxes.scale, x = box[1] * boxes.scale;
  const double w = box[2] * boxes.scale / 2, h = box[3] * boxes.scale / 2;
  const double cos = boxes.points > 1 ? ::cos(box[4]) : 1;
  const double sin = boxes.points > 1 ? ::sin(box[4]) : 0;
  const roi::Shape map = roi::on_level({}, {nullptr, g.height, g.width, boxes.scale});
  const int64_t image_start = row - row % g.cells;

  int64_t at = row * boxes.links;
  if (row == 0) links.starts[0] = 0;
  for (int point = 0; point < boxes.points; ++point) {
    const double u = point == 0 ? 0 : point & 1 ? w : -w, v = point == 0 ? 0 : point < 3 ? h : -h;
    const auto spot = roi::align::spot_at<A>(map, y + (u * sin + v * cos), x + (u * cos - v * sin));
    for (int i = 0; i < 4; ++i, ++at) {
      links.sources[at] = int32_t(spot.cells[0] < 0 ? g.rows : image_start + spot.cells[i]);
      links.weights[at] = spot.weights[i];
    }
  }
  links.starts[row + 1] = int32_t(at);
}

}  // namespace mmext::feature_align
