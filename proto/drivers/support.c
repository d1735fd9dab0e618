#include "proto/drivers/support.h"

#include "proto/drivers/nvidia_survey.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool is_among(const char *chip, const char *chips) {
    for (const char *at = chips; (at = strstr(at, chip)); at++)
        if (at[strlen(chip)] == ' ' || at[strlen(chip)] == '\0') return true;
    return false;
}

dcd_code check_nvidia_model(int ordinal, dcd_error *error) {
    nvidia_survey survey;
    dcd_error ignored;
    if (nvidia_survey_take(&survey, &ignored) != DCD_OK || ordinal < 0 || ordinal >= survey.count)
        return DCD_OK;
    const surveyed_gpu *gpu = &survey.gpus[ordinal];
    char chip[16];
    snprintf(chip, sizeof chip, "sm_%d", gpu->capability);
    if (gpu->capability == 0 || is_among(chip, NVIDIA_CHIPS)) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED, "the %s is %s, and decoded has kernels for %s", gpu->name,
                chip, NVIDIA_CHIPS);
}

/* As 10000 * major + 100 * minor + stepping. A CPU's node has 0. */
static long target_version(const char *path) {
    static const char key[] = "gfx_target_version ";
    FILE *properties = fopen(path, "re");
    if (!properties) return 0;
    long version = 0;
    for (char line[256]; fgets(line, sizeof line, properties);)
        if (strncmp(line, key, strlen(key)) == 0) version = strtol(line + strlen(key), NULL, 10);
    fclose(properties);
    return version;
}

/* The kernel's nodes are not numbered as HIP's devices are, so any one that is ours will do. */
dcd_code check_amd_model(int ordinal, dcd_error *error) {
    (void)ordinal;
    glob_t nodes = {0};
    glob("/sys/class/kfd/kfd/topology/nodes/*/properties", 0, NULL, &nodes);
    char chip[32] = "";
    for (size_t i = 0; i < nodes.gl_pathc && !(chip[0] && is_among(chip, AMD_CHIPS)); i++) {
        const int version = (int)target_version(nodes.gl_pathv[i]);
        if (version > 0)
            snprintf(chip, sizeof chip, "gfx%d%x%x", version / 10000, version / 100 % 100,
                     version % 100);
    }
    globfree(&nodes);
    if (!chip[0] || is_among(chip, AMD_CHIPS)) return DCD_OK;
    return fail(error, DCD_UNSUPPORTED, "the AMD GPU is %s, and decoded has kernels for %s", chip,
                AMD_CHIPS);
}
