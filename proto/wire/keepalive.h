/* A TCP peer that vanishes without a word is noticed only by the kernel's probes, which by default
 * begin after two hours. nng has no option for their timing and does not show its descriptors. */
#ifndef DECODED_PROTO_WIRE_KEEPALIVE_H
#define DECODED_PROTO_WIRE_KEEPALIVE_H

#include <stdint.h>

/* Makes this process's TCP socket with these ports close 20 s after its peer falls silent. Ports
 * are in network order. A `peer_port` of 0 means a listener, whose connections inherit that. */
void keepalive_tighten(uint16_t own_port, uint16_t peer_port);

#endif
