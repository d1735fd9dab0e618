#include "proto/drivers/loading.h"

#include <dlfcn.h>
#include <string.h>

dcd_code driver_look_up(void *library, const char *name, const driver_symbol *symbols, size_t count,
                        dcd_error *error) {
    if (!library)
        return fail(error, DCD_NO_DEVICE, "cannot load the %s driver: %s", name, dlerror());
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function)
            return fail(error, DCD_UNSUPPORTED, "the %s driver is too old: it lacks %s", name,
                        symbols[i].name);
        memcpy(symbols[i].pointer, &function, sizeof function);
    }
    return DCD_OK;
}

dcd_code driver_load_once(driver_loading *loading, dcd_error *error) {
    pthread_mutex_lock(&loading->lock);
    if (!loading->tried) loading->load(&loading->failure);
    loading->tried = true;
    pthread_mutex_unlock(&loading->lock);
    if (error && loading->failure.code != DCD_OK) *error = loading->failure;
    return loading->failure.code;
}
