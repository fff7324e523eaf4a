-- txoutbox schema version 2. Programs that know only version 1 go on working with it.

UPDATE {table_schema} SET version = 2, usable_from = 1 WHERE one = TRUE;
