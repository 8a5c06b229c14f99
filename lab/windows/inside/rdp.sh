#!/bin/sh
# Confirms a connection with NLA, as MS-RDPBCGR 2.2.1.2 lays it out.
head -c 19 >/dev/null
printf '\003\000\000\023\016\320\000\000\022\064\000\002\000\010\000\002\000\000\000'
sleep 1
