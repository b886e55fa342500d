// `weft demo`: Weft's three main jobs between two processes, on each lane.
#pragma once

namespace weft::apps {

/// `small` moves a sixteenth of the data.
void run_demo(bool small);

}  // namespace weft::apps
