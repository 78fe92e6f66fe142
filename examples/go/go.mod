module convert

go 1.19
