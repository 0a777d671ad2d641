/* Numbers as spreadsheets write them: 1234.5, 1,234.5, 1.234,5 or 1 234,5. A unit or an exponent may follow. */
#pragma once

#include "report/read/row.h"

/* '.' or ',' if the cell is a number that shows which mark its decimals have, or else 0. */
char numeral_decimal_mark(struct str cell);

/* Rewrites a number with a decimal point, nothing between its thousands, and no decimals that are all zero. Other text
 * stays as it is. With a `decimal` of 0, it fails for a number that could be read in two ways. */
bool numeral_respell(struct row *row, struct str *cell, char decimal, struct error *err);
