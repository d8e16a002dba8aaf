// An allocator for torch that keeps its pages. The C library hands a large block back to the system
// when it is freed, so each call of a model would fault in the same pages again.

#include <c10/core/Allocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <map>
#include <mutex>

namespace {

constexpr size_t LINE = 64, HUGE_PAGE = 2 << 20;

size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

// One range of addresses. A block takes the first gap that it fits, so calls that are alike touch
// the same pages.
class Arena : public c10::Allocator {
 public:
  std::mutex mutex;

  explicit Arena(size_t limit) {
    rlimit addresses;  // Under such a limit, even the unused part would be missed.
    if (getrlimit(RLIMIT_AS, &addresses) || addresses.rlim_cur != RLIM_INFINITY) return;
    limit = limit / HUGE_PAGE * HUGE_PAGE;
    void* start = mmap(nullptr, limit + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED) return;
    usable = (char*)round_up(size_t(start), HUGE_PAGE);
    gaps[usable] = limit;
#ifdef MADV_HUGEPAGE
    madvise(usable, limit, MADV_HUGEPAGE);
#endif
  }

  c10::DataPtr allocate(size_t size) override;

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  char* taken(size_t size) {
    const std::lock_guard lock(mutex);
    auto gap = std::find_if(gaps.begin(), gaps.end(), [&](auto x) { return x.second >= size; });
    if (gap == gaps.end()) return nullptr;
    const auto [start, length] = *gap;
    if (char* end = (char*)round_up(size_t(start + size), HUGE_PAGE); end > usable) {
      if (mprotect(usable, end - usable, PROT_READ | PROT_WRITE)) return nullptr;
      usable = end;
    }
    gaps.erase(gap);
    if (length > size) gaps[start + size] = length - size;
    blocks[start] = size;
    return start;
  }

  size_t give_back(char* start) {
    const std::lock_guard lock(mutex);
    auto block = blocks.extract(start);
    const size_t size = block.mapped();
    const auto own = gaps.insert(std::move(block)).position;
    join(own);
    if (own != gaps.begin()) join(std::prev(own));
    return size;
  }

  void release() {
    const std::lock_guard lock(mutex);
    for (const auto [start, length] : gaps) {
      const size_t first = round_up(size_t(start), HUGE_PAGE);
      const size_t stop = std::min(size_t(start + length), size_t(usable)) / HUGE_PAGE * HUGE_PAGE;
      if (first < stop) madvise((void*)first, stop - first, MADV_DONTNEED);
    }
  }

 private:
  std::map<char*, size_t> gaps, blocks;
  char* usable = nullptr;  // From here on, no page counts as the process's data.

  void join(std::map<char*, size_t>::iterator gap) {
    const auto next = std::next(gap);
    if (next == gaps.end() || gap->first + gap->second != next->first) return;
    gap->second += next->second;
    gaps.erase(next);
  }
};

Arena* ARENA;  // It is never destroyed, since a tensor may outlive any destructor.

void report(void* block, int64_t size) {
  c10::reportMemoryUsageToProfiler(block, size, 0, 0, c10::Device(c10::kCPU));
}

c10::DataPtr Arena::allocate(size_t size) {
  const size_t whole = round_up(size, LINE);  // 0 if it overflows
  char* block = whole ? taken(whole) : nullptr;
  if (!block) return c10::GetAllocator(c10::kCPU)->allocate(size);
  report(block, whole);
  auto free = [](void* block) { report(block, -int64_t(ARENA->give_back((char*)block))); };
  return {block, block, free, c10::Device(c10::kCPU)};
}

}  // namespace

// Only the first call's limit counts.
extern "C" c10::Allocator* arena(size_t limit) {
  static const int once = [&] {
    ARENA = new Arena(limit);
    auto unlock = [] { ARENA->mutex.unlock(); };
    return pthread_atfork([] { ARENA->mutex.lock(); }, unlock, unlock);
  }();
  return once ? nullptr : ARENA;
}

extern "C" void release() { ARENA->release(); }
