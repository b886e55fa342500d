// Embeds the fat binary that the build has made of device/kernels/kernels.cu.
asm(".pushsection .rodata\n"
    ".balign 64\n"
    ".globl weft_kernel_image\n"
    ".hidden weft_kernel_image\n"
    "weft_kernel_image:\n"
    ".incbin \"" WEFT_KERNELS
    "\"\n"
    ".popsection\n");
