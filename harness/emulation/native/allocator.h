// A model of torch's caching allocator, after c10/cuda/CUDACachingAllocator.cpp. It holds no data.
//
// Addresses are made up. Two chunks are neighbours if they touch, so segments are laid out with gaps, and
// the unmapped pages of an expandable segment are gaps too. All of it needs `state`.
#pragma once
#include <bit>

#include "accesses.h"
#include "node.h"

namespace emulation {

// torch's own constants.
constexpr int64_t kMiB = 1 << 20, kSmallest = 512, kSmall = kMiB, kSmallSegment = 2 * kMiB,
                  kAloneFrom = 10 * kMiB, kPage = 2 * kMiB;
inline int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// PYTORCH_CUDA_ALLOC_CONF.
struct AllocatorSettings {
  bool expandable = false;
  int64_t large_segment = 20 * kMiB, max_split = INT64_MAX, max_rounding = 20 * kMiB;
  double collect_above = 0;
  std::vector<int64_t> divisions;  // by the power of two in MiB

  int64_t rounded(int64_t size) const {
    int64_t floor = std::bit_floor(uint64_t(size));
    size_t power = std::max<int>(int(std::bit_width(uint64_t(floor))) - 21, 0);
    int64_t parts = divisions.empty() ? 0 : divisions[std::min(power, divisions.size() - 1)];
    return round_up(size, parts > 1 && size > kSmallest * parts ? floor / parts : kSmallest);
  }
};
inline auto& settings = *new AllocatorSettings;

struct Pool;
struct Chunk {
  enum State { kFree, kInUse, kAwaited };  // awaited: freed, but a stream of record_stream's may need it
  Pool* pool;
  int64_t at, size, requested = 0;
  State state = kFree;
  Accesses freed{};  // the latest of each queue to the blocks that lay here
  int64_t end() const { return at + size; }
};

// One stream's small or large chunks.
struct Pool {
  size_t queue;
  bool small, expandable;
  int64_t id, base;  // an id above 0 is a graph's or a MemPool's
  std::map<int64_t, Chunk> chunks{};
  std::set<std::pair<int64_t, int64_t>> cached{};  // the size and the address of each free chunk

  Chunk& add(int64_t at, int64_t size, Accesses freed = {}) {
    cached.emplace(size, at);
    return chunks[at] = {this, at, size, 0, Chunk::kFree, std::move(freed)};
  }
  void remove(const Chunk& chunk) { cached.erase({chunk.size, chunk.at}), chunks.erase(int64_t(chunk.at)); }
  Chunk* before(const Chunk& chunk) {
    auto found = chunks.find(chunk.at);
    return found != chunks.begin() && (--found)->second.end() == chunk.at ? &found->second : nullptr;
  }
  Chunk* after(const Chunk& chunk) {
    auto found = chunks.find(chunk.end());
    return found == chunks.end() ? nullptr : &found->second;
  }
  bool is_split(const Chunk& chunk) { return before(chunk) || after(chunk); }
  int64_t page() const { return small ? kSmallSegment : settings.large_segment; }
};

struct Stat {
  int64_t current = 0, peak = 0, allocated = 0, freed = 0;
  int64_t highest = 0;  // the program may reset `peak`
  void add(int64_t amount) {
    current += amount, (amount > 0 ? allocated : freed) += std::abs(amount);
    peak = std::max(peak, current), highest = std::max(highest, current);
  }
};

struct Allocator {
  // In the order of `STATS` in memory.py.
  enum Kind { kAllocations, kAllocated, kActives, kActive, kSegments, kReserved, kRequested, kKinds };
  struct Event {
    const char* action;
    int64_t at, size;
    size_t queue;
    Site site;
  };
  struct Awaited {
    Chunk* chunk;
    Clock clock;
    uint64_t launches;
  };

  DeviceIndex device = 0;
  Stat stats[kKinds][3];  // of all pools, the small ones and the large ones
  int64_t limit = INT64_MAX, retries = 0, ooms = 0;
  std::map<std::tuple<size_t, bool, bool, int64_t>, Pool> pools;
  std::map<int64_t, int> pool_users;
  std::deque<Awaited> awaited;
  std::deque<Event> trace;
  size_t trace_length = 0;
  Site site;  // of the request in hand
  int64_t next_segment = int64_t(1) << 46;

  int64_t now(Kind kind) const { return stats[kind][0].current; }
  void count(const Pool& pool, Kind kind, int64_t amount) {
    stats[kind][0].add(amount), stats[kind][pool.small ? 1 : 2].add(amount);
  }
  void note(const char* action, int64_t at, int64_t size, size_t queue) {
    if (!trace_length) return;
    trace.push_back({action, at, size, queue, site});
    while (trace.size() > trace_length) trace.pop_front();
  }

  Chunk* allocate(int64_t bytes, size_t queue, int64_t pool_id) {
    finish_awaited(false);
    int64_t size = settings.rounded(bytes), base = int64_t(pools.size() + 1) << 48;
    bool small = size <= kSmall, expandable = settings.expandable;
    Pool& pool =
        pools.try_emplace({queue, small, expandable, pool_id}, queue, small, expandable, pool_id, base)
            .first->second;
    Chunk* chunk = best_fit(pool, size);
    if (!chunk && limit != INT64_MAX && settings.collect_above) release_cache(settings.collect_above * limit);
    if (!chunk) chunk = grow(pool, size);
    if (!chunk) ++retries, empty_cache(), chunk = grow(pool, size);
    if (!chunk) return ++ooms, note("oom", 0, bytes, queue), nullptr;

    pool.cached.erase({chunk->size, chunk->at});
    int64_t rest = chunk->size - size;
    if (small || expandable ? rest >= kSmallest : size < settings.max_split && rest > kSmall)
      chunk->size = size, pool.add(chunk->end(), rest, chunk->freed);
    chunk->state = Chunk::kInUse, chunk->requested = bytes;
    count(pool, kAllocations, 1), count(pool, kAllocated, chunk->size), count(pool, kRequested, bytes);
    count(pool, kActives, 1), count(pool, kActive, chunk->size);
    note("alloc", chunk->at, bytes, queue);
    return chunk;
  }

  // `needed` is where record_stream's streams stand.
  void free(Chunk& chunk, const Clock& needed) {
    count(*chunk.pool, kAllocations, -1), count(*chunk.pool, kAllocated, -chunk.size);
    note("free_requested", chunk.at, chunk.requested, chunk.pool->queue);
    if (needed.ticks.empty()) return put_back(chunk);
    chunk.state = Chunk::kAwaited, awaited.push_back({&chunk, needed, launches});
  }

  void empty_cache() { finish_awaited(true), release_cache(0); }

 private:
  // How soon a GPU gets there depends on its speed. This takes the latest moment, and so the most memory.
  void finish_awaited(bool all) {
    std::erase_if(awaited, [&](const Awaited& each) {
      return (all || must_be_done(each.clock, each.launches)) && (put_back(*each.chunk), true);
    });
  }

  void put_back(Chunk& chunk) {
    Pool& pool = *chunk.pool;
    count(pool, kActives, -1), count(pool, kActive, -chunk.size), count(pool, kRequested, -chunk.requested);
    note("free_completed", chunk.at, chunk.requested, pool.queue);
    int64_t at = chunk.at, end = chunk.end();
    Accesses freed = std::move(chunk.freed);
    for (Chunk* other : {pool.before(chunk), pool.after(chunk)})
      if (other && other->state == Chunk::kFree) {
        at = std::min(at, other->at), end = std::max(end, other->end());
        for (const Access& access : other->freed) keep_latest(freed, access);
        pool.remove(*other);
      }
    pool.remove(chunk), pool.add(at, end - at, std::move(freed));
  }

  Chunk* best_fit(Pool& pool, int64_t size) {
    auto fit = pool.cached.lower_bound({size, 0});
    if (fit == pool.cached.end()) return nullptr;
    auto room = [&](auto each) {  // torch spares a chunk that could grow into the gap after it
      auto next = pool.chunks.upper_bound(each->second);
      return next == pool.chunks.end() ? INT64_MAX : next->first - each->second;
    };
    while (pool.expandable && std::next(fit) != pool.cached.end() && room(std::next(fit)) < room(fit)) ++fit;
    if (fit->first >= (size < settings.max_split ? settings.max_split : size + settings.max_rounding))
      return nullptr;
    return &pool.chunks.at(fit->second);
  }

  bool reserve(Pool& pool, int64_t at, int64_t bytes) {
    if (bytes > 0 && (now(kReserved) + bytes > limit || !claim(device, bytes))) return false;
    if (bytes < 0) held(device) += bytes;
    count(pool, kReserved, bytes);
    if (!pool.expandable) count(pool, kSegments, bytes > 0 ? 1 : -1);
    const char* actions[2][2] = {{"segment_free", "segment_alloc"}, {"segment_unmap", "segment_map"}};
    note(actions[pool.expandable][bytes > 0], at, std::abs(bytes), pool.queue);
    return true;
  }

  Chunk* grow(Pool& pool, int64_t size) {
    if (pool.expandable) return expand(pool, size);
    int64_t bytes = size < kAloneFrom ? pool.page() : round_up(size, kPage);
    if (!reserve(pool, next_segment - bytes, bytes)) return nullptr;
    Chunk& chunk = pool.add(next_segment - bytes, bytes);
    next_segment -= bytes + kPage;  // CUDA's addresses go down, and the lower of two equal chunks wins
    return &chunk;
  }

  // Maps the pages that the first long enough run of free chunks and gaps lacks.
  Chunk* expand(Pool& pool, int64_t size) {
    int64_t start = pool.base;
    for (const auto& [at, chunk] : pool.chunks) {
      if (at - start >= size) break;
      if (chunk.state != Chunk::kFree) start = chunk.end();
    }
    int64_t end = pool.base + round_up(start - pool.base + size, pool.page()), mapped = 0;
    std::vector<Chunk*> within;
    for (auto each = pool.chunks.lower_bound(start);
         each != pool.chunks.end() && each->first <= end && each->second.state == Chunk::kFree; ++each)
      within.push_back(&each->second), mapped += each->second.size, end = std::max(end, each->second.end());
    if (!reserve(pool, start + mapped, end - start - mapped)) return nullptr;
    Accesses freed;
    for (Chunk* chunk : within) {
      for (const Access& access : chunk->freed) keep_latest(freed, access);
      pool.remove(*chunk);
    }
    return &pool.add(start, end - start, std::move(freed));
  }

  void release_cache(int64_t down_to) {
    for (auto& [key, pool] : pools) {
      if (pool.id && pool_users[pool.id]) continue;
      for (auto [size, at] : std::set(pool.cached)) {
        int64_t first = at, last = at + size;
        if (pool.expandable) {
          first = pool.base + round_up(at - pool.base, pool.page());
          last -= (last - pool.base) % pool.page();
        } else if (pool.is_split(pool.chunks.at(at))) {
          continue;
        }
        if (first >= last || now(kReserved) <= down_to) continue;
        reserve(pool, first, first - last), pool.remove(pool.chunks.at(at));
        if (at < first) pool.add(at, first - at);
        if (last < at + size) pool.add(last, at + size - last);
      }
    }
  }
};

inline Allocator& allocator_of(DeviceIndex device) {
  static Allocator* made[kMaxDevices];
  if (!made[device]) (made[device] = new Allocator)->device = device;
  return *made[device];
}

}  // namespace emulation
