# A script that writes the list of what libweft.so exports, as the linker's version script OUTPUT.
#
# Public is whatever a source file in ARCHIVES defines in namespace weft and outside detail, so no header needs marks.
# Inline functions stay inside: each program has its own. tests/package/check_exports.py holds the result to the headers.

# What the headers' inline code reaches in weft::detail, as the start of each mangled name.
set(detail 11pool_caches 20pool_allocate_slowly 16pool_free_slowly 18empty_future_error 9StateBase 5Relay 4Join)
list(JOIN detail | detail)

set(in_weft "_ZNK?[RO]?4weft")
# Weak symbols that programs count on: an extern template, an exception's identity, and the tables of a class that they
# construct and the library implements.
set(weak "${in_weft}14BasicPageTableI|_ZT[ISV]N4weft9ExceptionE$|_ZT[IV]N4weft6detail4JoinE$")

execute_process(COMMAND ${NM} --portability --defined-only --extern-only ${ARCHIVES} OUTPUT_VARIABLE listing
                ERROR_QUIET COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "\n_Z(T[ISV])?NK?[RO]?4weft[^ \n]* [TDBR]" strong "${listing}")
string(REGEX MATCHALL "\n_Z(T[ISV])?NK?[RO]?4weft[^ \n]* [WV]" shared "${listing}")
list(TRANSFORM strong REPLACE "\n| .$" "")
list(TRANSFORM shared REPLACE "\n| .$" "")

set(reached ${strong})
list(FILTER reached INCLUDE REGEX "^(${in_weft}6detail(${detail})|${weak})")
list(FILTER strong EXCLUDE REGEX "^_Z(T[ISV])?NK?[RO]?4weft(6device)?6detail")
list(FILTER shared INCLUDE REGEX "^(${weak})")

set(symbols ${strong} ${reached} ${shared})
list(REMOVE_DUPLICATES symbols)
list(SORT symbols)
list(JOIN symbols ";\n    " symbols)
file(WRITE ${OUTPUT} "{\n  global:\n    ${symbols};\n  local:\n    *;\n};\n")
