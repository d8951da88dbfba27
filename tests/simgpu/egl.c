/* libEGL.so.1 for the simulated node: device queries only. It lists the cards in reverse, after a
   Mesa device that shares the last card's UUID. With SIMGPU_EGL_CUDA_IDS set, it reports CUDA id 0
   for the card that the mask names. */
#include "node.h"

static Card mesa;

static unsigned devices(int room, Card **out, int *count) {
    if (!load_node()) return 0;
    mesa = cards[n_cards - 1];
    *count = 0;
    out[(*count)++] = &mesa;
    for (int i = n_cards - 1; i >= 0 && *count < room; i--) out[(*count)++] = &cards[i];
    return 1;
}

static unsigned binary(Card *c, int name, int room, unsigned char *out, int *size) {
    const char *hex = c->uuid + 4;
    for (*size = 0; *size < 16; ++*size, hex += 2) sscanf(hex += *hex == '-', "%2hhx", out + *size);
    return name == 0x335C;
}

static const char *string(Card *c, int name) { return c == &mesa ? "nouveau" : "nvidia"; }

static unsigned attribute(Card *c, int name, long *value) {
    const char *mask = getenv("CUDA_VISIBLE_DEVICES");
    *value = 0;
    return name == 0x323A && getenv("SIMGPU_EGL_CUDA_IDS") && mask && !strcmp(mask, c->uuid);
}

void *eglGetProcAddress(const char *name) {
    if (!strcmp(name, "eglQueryDevicesEXT")) return devices;
    if (!strcmp(name, "eglQueryDeviceBinaryEXT")) return binary;
    if (!strcmp(name, "eglQueryDeviceStringEXT")) return string;
    if (!strcmp(name, "eglQueryDeviceAttribEXT")) return attribute;
    return NULL;
}
