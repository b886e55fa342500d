// Finding a library's imports through its relocations, and replacing four of them.
#include "transports/fabric/imports.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <span>
#include <string_view>

#include "engine/support/system.hpp"

namespace weft::detail::fabric {
namespace {

/// Null for any other import.
void* replacement_for(std::string_view name) noexcept {
  const auto address = [](auto lambda) { return reinterpret_cast<void*>(+lambda); };
  if (name == "socket")
    return address([](int family, int type, int kind) { return ::socket(family, type | SOCK_CLOEXEC, kind); });
  if (name == "socketpair") {
    return address([](int family, int type, int kind, int* ends) {
      return ::socketpair(family, type | SOCK_CLOEXEC, kind, ends);
    });
  }
  if (name == "accept")
    return address([](int door, sockaddr* peer, socklen_t* size) { return ::accept4(door, peer, size, SOCK_CLOEXEC); });
  return name == "epoll_create" ? address([](int /*size*/) { return ::epoll_create1(EPOLL_CLOEXEC); }) : nullptr;
}

/// Whether the loader has made that page of a library's data read-only, after relocating it.
bool is_sealed(std::uintptr_t page) noexcept {
  const auto covers = [](dl_phdr_info* object, std::size_t /*size*/, void* wanted) {
    const std::uintptr_t first = *static_cast<std::uintptr_t*>(wanted), past = first + system_page_size();
    for (const Elf64_Phdr& segment : std::span{object->dlpi_phdr, object->dlpi_phnum}) {
      const std::uintptr_t begin = object->dlpi_addr + segment.p_vaddr;
      if (segment.p_type == PT_GNU_RELRO && begin < past && past <= begin + segment.p_memsz) return 1;
    }
    return 0;
  };
  return ::dl_iterate_phdr(covers, &page) != 0;
}

void replace_import(std::uintptr_t slot, void* function) noexcept {
  const std::uintptr_t page = slot - slot % system_page_size();
  const bool was_sealed = is_sealed(page);
  if (was_sealed && ::mprotect(reinterpret_cast<void*>(page), system_page_size(), PROT_READ | PROT_WRITE) != 0) return;
  std::atomic_ref{*reinterpret_cast<void**>(slot)} = function;
  if (was_sealed) ::mprotect(reinterpret_cast<void*>(page), system_page_size(), PROT_READ);
}

/// The library goes on calling the replacements for its other users, after a plug-in that holds Weft was closed.
void keep_replacements_loaded() noexcept {
  Dl_info origin{};
  void* object = nullptr;
  if (::dladdr1(reinterpret_cast<void*>(&replacement_for), &origin, &object, RTLD_DL_LINKMAP) != 0)
    ::dlopen(static_cast<link_map*>(object)->l_name, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
}

}  // namespace

void make_imports_close_on_exec(void* library) noexcept {
  link_map* object = nullptr;
  if (::dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&object)) != 0) return;
  keep_replacements_loaded();
  std::array<std::uintptr_t, DT_JMPREL + 1> values{};
  for (const Elf64_Dyn* entry = object->l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (const auto tag = static_cast<std::size_t>(entry->d_tag); tag < values.size()) values[tag] = entry->d_un.d_val;
  }
  // Some loaders have added the library's address to these, and some have not.
  const auto table = [&](std::size_t tag) { return values[tag] + (values[tag] < object->l_addr ? object->l_addr : 0); };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(table(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(table(DT_STRTAB));
  using Tags = std::pair<std::size_t, std::size_t>;
  for (const auto& [first, size] : {Tags{DT_RELA, DT_RELASZ}, Tags{DT_JMPREL, DT_PLTRELSZ}}) {
    for (const Elf64_Rela& relocation :
         std::span{reinterpret_cast<const Elf64_Rela*>(table(first)), values[size] / sizeof(Elf64_Rela)}) {
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      if (void* function = symbol.st_shndx == SHN_UNDEF ? replacement_for(names + symbol.st_name) : nullptr)
        replace_import(object->l_addr + relocation.r_offset, function);
    }
  }
}

}  // namespace weft::detail::fabric
