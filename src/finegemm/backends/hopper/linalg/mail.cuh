// How the CTAs of a cooperatively launched panel kernel exchange values, through a mailbox in global memory.
//
// A packet is written and read as one access, and carries the tag of its round, so it needs no fence. Tags never repeat
// in a mailbox. Rounds use two sets of slots in turn: no CTA can send for round r + 2 before it has heard from all CTAs
// in round r + 1, and by then they have read round r.
#pragma once
#include "linalg/scalars.cuh"

struct alignas(16) Packet {
  u64 bits;
  int note, tag;
};

DEVICE void post(Packet* slot, Packet packet) {
  asm volatile("{.reg .b128 all; .reg .b64 rest; mov.b64 rest, {%2, %3}; mov.b128 all, {%1, rest};"
               " st.relaxed.gpu.global.b128 [%0], all;}"
               ::"l"(slot), "l"(packet.bits), "r"(packet.note), "r"(packet.tag) : "memory");
}

DEVICE Packet peek(const Packet* slot) {
  Packet packet;
  asm volatile("{.reg .b128 all; .reg .b64 rest; ld.relaxed.gpu.global.b128 all, [%3]; mov.b128 {%0, rest}, all;"
               " mov.b64 {%1, %2}, rest;}"
               : "=l"(packet.bits), "=r"(packet.note), "=r"(packet.tag) : "l"(slot) : "memory");
  return packet;
}

// Spins until the slots first, first + 32, and so on have the tag. The slot `last` stands in for any after it.
template <int COUNT> DEVICE void receive(Packet (&packets)[COUNT], const Packet* slots, int first, int last, int tag) {
  for (bool waits = true; waits;) {
    UNROLL for (int i = 0; i < COUNT; ++i) packets[i] = peek(slots + min(first + 32 * i, last));
    waits = false;
    UNROLL for (const Packet& packet : packets) waits |= packet.tag != tag;
  }
}

DEVICE u64 bits_of(float value) { return __float_as_uint(value); }
DEVICE u64 bits_of(double value) { return __double_as_longlong(value); }
DEVICE Real value_of(const Packet& packet) {
  return sizeof(Real) == 8 ? Real(__longlong_as_double(packet.bits)) : Real(__uint_as_float(packet.bits));
}

constexpr int CTAS_PER_LANE = (MOST_CTAS + 31) / 32;
