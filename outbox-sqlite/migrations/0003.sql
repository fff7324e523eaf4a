-- txoutbox schema version 3. Writers, and relays and consumers of version 2, go on working with it.

UPDATE {table_schema} SET version = 3, usable_from = 2;
