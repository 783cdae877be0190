/* A first-fit allocator over a few large mappings.
 *
 * A chunk is a list of its live blocks in address order, headed by an empty one. The gaps between
 * them are the free space, so nothing has to be merged when a block is freed. */
#include "runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#define ALIGNMENT ((size_t)64)
#define HUGE_PAGE ((size_t)2 << 20)
#define SMALLEST_CHUNK ((size_t)256 << 10)

typedef struct Block {
  _Alignas(ALIGNMENT) struct Block* next;
  struct Block* previous;
  size_t size; /* including this header */
  /* Only the head of a chunk uses these. */
  size_t chunk_size;
  struct Block* next_chunk;
} Block;

static size_t round_up(size_t value, size_t unit) { return (value + unit - 1) / unit * unit; }

/* Rounding a second time changes nothing, so `unmap_pages` takes either size. */
static size_t mapped_size(size_t bytes) {
  size_t size = round_up(bytes ? bytes : 1, (size_t)sysconf(_SC_PAGESIZE));
  return size >= HUGE_PAGE / 2 ? round_up(size, HUGE_PAGE) : size;
}

void* map_pages(size_t bytes) {
  /* Linux may promise more memory than the machine has, and kill the process when it is used. */
  if (bytes / (size_t)sysconf(_SC_PAGESIZE) > (size_t)sysconf(_SC_PHYS_PAGES)) return NULL;
  size_t size = mapped_size(bytes);
  size_t slack = size >= HUGE_PAGE ? HUGE_PAGE : 0;
  char* base = mmap(NULL, size + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return NULL;
  if (!slack) return base;
  size_t lead = round_up((uintptr_t)base, HUGE_PAGE) - (uintptr_t)base;
  if (lead) munmap(base, lead);
  munmap(base + lead + size, slack - lead);
  madvise(base + lead, size, MADV_HUGEPAGE);
  return base + lead;
}

void unmap_pages(void* pages, size_t bytes) { munmap(pages, mapped_size(bytes)); }

/* Returns a block from the first gap in `chunk` that is large enough, or NULL. */
static void* allocate_in(Block* chunk, size_t size) {
  for (Block* before = chunk; before; before = before->next) {
    char* start = (char*)before + before->size;
    char* end = before->next ? (char*)before->next : (char*)chunk + chunk->chunk_size;
    if ((size_t)(end - start) < size) continue;
    Block* block = (Block*)start;
    *block = (Block){.next = before->next, .previous = before, .size = size};
    if (block->next) block->next->previous = block;
    before->next = block;
    return block + 1;
  }
  return NULL;
}

/* Maps a chunk of at least `needed` bytes, which doubles the heap if memory allows. */
static Block* grow(Heap* heap, size_t needed) {
  size_t size = heap->capacity > SMALLEST_CHUNK ? heap->capacity : SMALLEST_CHUNK;
  Block* chunk = size > needed ? map_pages(size) : NULL;
  if (!chunk) chunk = map_pages(size = needed);
  if (!chunk) return NULL;
  *chunk = (Block){.size = sizeof(Block), .chunk_size = mapped_size(size)};
  heap->capacity = (heap->chunks ? heap->capacity : 0) + chunk->chunk_size;
  return chunk;
}

void* heap_alloc(Heap* heap, int64_t bytes) {
  if (bytes < 0) return NULL;
  size_t size = sizeof(Block) + round_up((size_t)bytes, ALIGNMENT);
  Block** link = &heap->chunks;
  for (; *link; link = &(*link)->next_chunk) {
    void* data = allocate_in(*link, size);
    if (data) return data;
  }
  *link = grow(heap, sizeof(Block) + size);
  return *link ? allocate_in(*link, size) : NULL;
}

void heap_free(void* data) {
  if (!data) return;
  Block* block = (Block*)data - 1;
  block->previous->next = block->next;
  if (block->next) block->next->previous = block->previous;
}

/* Frees every block. If there are several chunks, the next allocation replaces them with one. */
void heap_reset(Heap* heap) {
  if (!heap->chunks) return;
  if (heap->chunks->next_chunk) {
    heap_release(heap);
  } else {
    heap->chunks->next = NULL;
  }
}

void heap_release(Heap* heap) {
  Block* chunk = heap->chunks;
  heap->chunks = NULL;
  while (chunk) {
    Block* next = chunk->next_chunk;
    unmap_pages(chunk, chunk->chunk_size);
    chunk = next;
  }
}
