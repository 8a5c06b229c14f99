#!/bin/sh
umount /c
busybox poweroff -f
