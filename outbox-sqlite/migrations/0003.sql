-- txoutbox schema version 3. Programs that know only an earlier version go on working with it.

UPDATE {table_schema} SET version = 3, usable_from = 1;
