# read_answers NAME finds an answer file on a CD. answer XPATH then gives a text in it.
read_answers() {
    sed 's/ xmlns="[^"]*"//' /cd/*/"$1" >/tmp/answers.xml
}
answer() {
    xmllint --xpath "string($1)" /tmp/answers.xml
}
