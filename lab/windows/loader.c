/* Starts \linux beside it. Built with PROMPT, it gives up unless a key comes in five seconds. */
#include <efi.h>
#include <efilib.h>

#ifdef PROMPT
#define PHASE L"setup"
#else
#define PHASE L"installed"
#endif

static CHAR16 options[] =
    L"initrd=\\initrd rdinit=/lab/init.sh console=ttyS0 quiet tsc=reliable mitigations=off nokaslr "
    L"cryptomgr.notests phase=" PHASE;

EFI_STATUS efi_main(EFI_HANDLE self, EFI_SYSTEM_TABLE *table) {
    EFI_LOADED_IMAGE *image;
    EFI_HANDLE kernel;
    InitializeLib(self, table);
#ifdef PROMPT
    uefi_call_wrapper(ST->ConIn->Reset, 2, ST->ConIn, FALSE);
    Print(L"Press any key to boot from CD or DVD.\n");
    if (WaitForSingleEvent(ST->ConIn->WaitForKey, 5 * 10000000ULL) == EFI_TIMEOUT)
        return EFI_TIMEOUT;
#endif
    uefi_call_wrapper(BS->HandleProtocol, 3, self, &LoadedImageProtocol, (void **)&image);
    EFI_DEVICE_PATH *path = FileDevicePath(image->DeviceHandle, L"\\linux");
    EFI_STATUS status = uefi_call_wrapper(BS->LoadImage, 6, FALSE, self, path, NULL, 0, &kernel);
    if (EFI_ERROR(status))
        return status;
    uefi_call_wrapper(BS->HandleProtocol, 3, kernel, &LoadedImageProtocol, (void **)&image);
    image->LoadOptions = options;
    image->LoadOptionsSize = sizeof options;
    return uefi_call_wrapper(BS->StartImage, 3, kernel, NULL, NULL);
}
