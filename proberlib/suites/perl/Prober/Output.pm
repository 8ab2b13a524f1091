# What the program tells proberlib, as lines of JSON.
package Prober::Output;

use strict;
use warnings;

# A file for all the blocks or, beside the server of one block, a socket.
our $CHANNEL;
open $CHANNEL, delete $ENV{STAND_IN_MODE}, delete $ENV{STAND_IN_OUTPUT} or die "cannot write the blocks: $!\n";

# Unbuffered, so that the blocks so far survive a program that is killed.
sub emit {
    my $line = json(@_) . "\n";
    while (length $line) {
        my $written = syswrite $CHANNEL, $line or die "cannot write the blocks: $!\n";
        substr $line, 0, $written, '';
    }
}

# Every scalar is a string, with one character for each byte.
sub json {
    my ($value) = @_;
    return 'null' unless defined $value;
    return json({ pattern => "$value" }) if ref $value eq 'Regexp';
    return json({ function => 1 }) if ref $value eq 'CODE';
    return '[' . join(',', map { json($_) } @$value) . ']' if ref $value eq 'ARRAY';
    return '{' . join(',', map { json($_) . ':' . json($value->{$_}) } keys %$value) . '}' if ref $value eq 'HASH';
    my $text = "$value";
    utf8::encode($text) unless utf8::downgrade($text, 1);
    return '"' . $text =~ s/([^ !#-\[\]-~])/sprintf '\u%04x', ord $1/ger . '"';
}

1;
