#pragma once

#include "base/driver.h"

/* Calls cuInit, first setting the MPS variables if the tenant is to be an MPS client. */
CUresult mps_init_driver(unsigned flags);
/* Whether this process was given its MPS limits, and the driver says that it reached the MPS server. */
bool mps_is_client(void);
