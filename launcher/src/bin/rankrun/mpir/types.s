/* The start of the DWARF 4 unit for MPIR's variables, and the macros that complete it. It says:
 *
 *     typedef struct {{ char *host_name; char *executable_name; int pid; }} MPIR_PROCDESC;
 *
 * The sections are `unique`, because the compiler's own units assume that they start theirs.
 */

/* An abbreviation: its code, its tag, whether it has children, and pairs of attribute and form.
 *
 * Attributes: 0x02 location, 0x03 name, 0x0b byte_size, 0x13 language, 0x38 data_member_location,
 *             0x3e encoding, 0x3f external, 0x49 type
 * Forms:      0x08 string, 0x0b data1, 0x13 ref4, 0x18 exprloc, 0x19 flag_present
 */
.pushsection .debug_abbrev, "", %progbits, unique, 1
.Lmpir_abbreviations:
    .byte 1, 0x11, 1,  0x03, 0x08,  0x13, 0x0b,  0, 0                           /* compile_unit */
    .byte 2, 0x24, 0,  0x03, 0x08,  0x0b, 0x0b,  0x3e, 0x0b,  0, 0              /* base_type */
    .byte 3, 0x0f, 0,  0x0b, 0x0b,  0x49, 0x13,  0, 0                           /* pointer_type */
    .byte 4, 0x13, 1,  0x03, 0x08,  0x0b, 0x0b,  0, 0                           /* structure_type */
    .byte 5, 0x0d, 0,  0x03, 0x08,  0x49, 0x13,  0x38, 0x0b,  0, 0              /* member */
    .byte 6, 0x16, 0,  0x03, 0x08,  0x49, 0x13,  0, 0                           /* typedef */
    .byte 7, 0x34, 0,  0x03, 0x08,  0x49, 0x13,  0x3f, 0x19,  0x02, 0x18,  0, 0 /* variable */
    .byte 0
.popsection

/* The start of an entry whose first attributes are a name and a type. */
.macro mpir_typed code, name, type
    .byte \code
    .asciz "\name"
    .4byte .Lmpir_\type - .Lmpir_unit
.endm

.macro mpir_variable name, type, symbol
    mpir_typed 7, \name, \type
    .byte 9, 0x03 /* Nine bytes: DW_OP_addr and the address. */
    .8byte \symbol
.endm

.macro mpir_end
    .byte 0
.Lmpir_end:
.popsection
.endm

.pushsection .debug_info, "", %progbits, unique, 1
.Lmpir_unit:
    /* The header: length, version, abbreviations, and the size of an address. */
    .4byte .Lmpir_end - .Lmpir_unit - 4
    .2byte 4
    .4byte .Lmpir_abbreviations
    .byte 8

    .byte 1
    .asciz "mpir.c"
    .byte 0x0c /* DW_LANG_C99 */
.Lmpir_int:
    .byte 2
    .asciz "int"
    .byte 4, 0x05 /* DW_ATE_signed */
.Lmpir_char:
    .byte 2
    .asciz "char"
    .byte 1, 0x06 /* DW_ATE_signed_char */
.Lmpir_string:
    .byte 3, 8
    .4byte .Lmpir_char - .Lmpir_unit
.Lmpir_struct:
    .byte 4
    .asciz "MPIR_PROCDESC"
    .byte {size}
    mpir_typed 5, host_name, string
    .byte {host_name}
    mpir_typed 5, executable_name, string
    .byte {executable_name}
    mpir_typed 5, pid, int
    .byte {pid}
    .byte 0
.Lmpir_typedef:
    mpir_typed 6, MPIR_PROCDESC, struct
.Lmpir_table:
    .byte 3, 8
    .4byte .Lmpir_typedef - .Lmpir_unit
