// openpi's encoding: msgpack, with arrays as tagged maps. The readers throw ConnectionError.
#pragma once

#include "qi/messages.hpp"

namespace qi::wire {

std::string pack(const Observation& observation);
std::string pack_observe(std::uint64_t id, const Observation& observation, const ObserveOptions& options);
std::string pack_reset(std::optional<std::uint64_t> seed);

Metadata read_metadata(std::string_view message);
Chunk read_reply(std::string_view message, const Metadata& metadata);
Answer read_answer(std::string_view message, const Metadata& metadata);

}  // namespace qi::wire
