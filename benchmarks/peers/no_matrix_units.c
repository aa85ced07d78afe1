/* A Vulkan layer that leaves the extensions for cooperative matrices and vectors out of a device's
 * list. It takes no part in a device's own calls, so it costs no time. */
#include <stdlib.h>
#include <string.h>
#include <vulkan/vk_layer.h>

/* Every instance has the same layers below this one. */
static PFN_vkGetInstanceProcAddr next_address;
static PFN_vkEnumerateDeviceExtensionProperties next_list;

static VkResult VKAPI_CALL create_instance(const VkInstanceCreateInfo* info,
                                           const VkAllocationCallbacks* allocator,
                                           VkInstance* instance) {
  VkLayerInstanceCreateInfo* link = (VkLayerInstanceCreateInfo*)info->pNext;
  while (link->sType != VK_STRUCTURE_TYPE_LOADER_INSTANCE_CREATE_INFO ||
         link->function != VK_LAYER_LINK_INFO) {
    link = (VkLayerInstanceCreateInfo*)link->pNext;
  }
  next_address = link->u.pLayerInfo->pfnNextGetInstanceProcAddr;
  link->u.pLayerInfo = link->u.pLayerInfo->pNext;
  const VkResult result =
      ((PFN_vkCreateInstance)next_address(NULL, "vkCreateInstance"))(info, allocator, instance);
  if (result == VK_SUCCESS) {
    next_list = (PFN_vkEnumerateDeviceExtensionProperties)next_address(
        *instance, "vkEnumerateDeviceExtensionProperties");
  }
  return result;
}

static VkResult VKAPI_CALL list_extensions(VkPhysicalDevice device, const char* layer,
                                           uint32_t* count, VkExtensionProperties* extensions) {
  uint32_t total = 0;
  uint32_t kept = 0;
  VkResult result = next_list(device, layer, &total, NULL);
  if (result != VK_SUCCESS) return result;
  VkExtensionProperties* all = calloc(total + 1, sizeof *all);
  if (all == NULL) return VK_ERROR_OUT_OF_HOST_MEMORY;
  result = next_list(device, layer, &total, all);
  for (uint32_t at = 0; at < total && result == VK_SUCCESS; ++at) {
    if (strstr(all[at].extensionName, "_cooperative_") != NULL) continue;
    if (extensions != NULL && kept == *count) {
      result = VK_INCOMPLETE;
    } else {
      if (extensions != NULL) extensions[kept] = all[at];
      ++kept;
    }
  }
  free(all);
  *count = kept;
  return result;
}

static PFN_vkVoidFunction VKAPI_CALL address(VkInstance instance, const char* name) {
  if (strcmp(name, "vkGetInstanceProcAddr") == 0) return (PFN_vkVoidFunction)address;
  if (strcmp(name, "vkCreateInstance") == 0) return (PFN_vkVoidFunction)create_instance;
  if (strcmp(name, "vkEnumerateDeviceExtensionProperties") == 0) {
    return (PFN_vkVoidFunction)list_extensions;
  }
  return next_address == NULL ? NULL : next_address(instance, name);
}

VkResult VKAPI_CALL vkNegotiateLoaderLayerInterfaceVersion(VkNegotiateLayerInterface* interface) {
  interface->loaderLayerInterfaceVersion = 2;
  interface->pfnGetInstanceProcAddr = address;
  interface->pfnGetDeviceProcAddr = NULL;
  interface->pfnGetPhysicalDeviceProcAddr = NULL;
  return VK_SUCCESS;
}
