/* The names of devices, for those who must check one long before it is opened. */
#pragma once

#include "base/common.h"

#define DEVICE_NAMES "auto, cpu, cuda, cuda:N, mlx or ref"

/* Whether backend_open() knows the kind of device. That machine may still lack it. */
bool device_is_known(const char *device);
